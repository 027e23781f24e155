"""Run benchmarks, and write what each prints between its markers in docs/benchmarks.md."""

from __future__ import annotations

import re
import subprocess
import sys
from pathlib import Path

import common

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "benchmarks.md"
BLOCK = re.compile(r"<!-- ((\w+)\.py[^>]*) -->\n.*?<!-- end -->", re.DOTALL)


def output_of(command: str, options: list[str]) -> str:
    """Run a benchmark. Return its tables, and the first clause of each warning from the library."""
    script, *args = command.split()
    run = subprocess.run([sys.executable, HERE / script, *args, *options], capture_output=True)
    if run.returncode:
        sys.exit(f"{command} failed, and its tables stay as they were:\n{run.stderr.decode()}")
    clauses = re.findall(r"EbmpplWarning: (.*?)[:,.] ", run.stderr.decode())
    warnings = [f'The run warned: "{clause}."' for clause in dict.fromkeys(clauses)]
    return "\n\n".join([run.stdout.decode().strip(), *warnings])


def main() -> None:
    options, blocks = common.parser(__doc__), list(BLOCK.finditer(PAGE.read_text()))
    options.add_argument("names", nargs="*", help="scripts, without .py; all of them take hours")
    args = options.parse_args()
    if unknown := set(args.names) - (names := {block[2] for block in blocks}):
        options.error(f"{sorted(unknown)} is not among {sorted(names)}")
    for block in blocks:
        if block[2] in (args.names or names):
            print(block[1], flush=True)
            tables = output_of(block[1], ["--data", str(args.data)])
            new = f"<!-- {block[1]} -->\n\n{tables}\n\n<!-- end -->"
            PAGE.write_text(PAGE.read_text().replace(block[0], new))


if __name__ == "__main__":
    main()
