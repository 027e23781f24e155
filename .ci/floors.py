"""Print the oldest versions that pyproject.toml allows with some extras, as pins for pip.

Usage: python .ci/floors.py pyro examples
"""

import re
import sys
import tomllib
from pathlib import Path

# Other releases of torch come with gigabytes of CUDA libraries, so its floor goes untested.
UNPINNED = {"torch"}


def floors(requirements: list[str]) -> dict[str, tuple[int, ...]]:
    """The highest lower bound of each package, since an extra may raise one."""
    found: dict[str, tuple[int, ...]] = {}
    for requirement in requirements:
        bound = re.fullmatch(r"([\w-]+)>=([\d.]+)(,[^;]*)?", requirement)
        if bound is None:
            sys.exit(f"Write {requirement!r} in pyproject.toml as name>=version.")
        version = tuple(map(int, bound[2].split(".")))
        found[bound[1]] = max(version, found.get(bound[1], ()))
    return found


def main(extras: list[str]) -> None:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    optional = [line for extra in extras for line in project["optional-dependencies"][extra]]
    for name, version in floors(project["dependencies"] + optional).items():
        if name not in UNPINNED:
            print(f"{name}=={'.'.join(map(str, version))}")


if __name__ == "__main__":
    main(sys.argv[1:])
