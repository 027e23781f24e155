"""Every ready-made model with every kernel, guide and objective, each against an oracle.

`densities` and `posteriors` are the oracles, and `models` gives each model its own. `kernels`,
`guides` and `objectives` hold the checks. `python -m tests.pairings` runs them all on Pyro, and
prints the tables of docs/pairings.md.
"""

from tests.pairings import guides, kernels, objectives
from tests.pairings.models import MODELS

WORKS, REFUSED = "✓", "·"
TABLES = {"Kernels": kernels.CHECKS, "Guides": guides.CHECKS, "Objectives": objectives.CHECKS}
CHECKS = {partner: check for table in TABLES.values() for partner, check in table.items()}


def check(ppl, model, partner):
    """Raises the package's ValueError if it refuses the pairing, and fails if the result is off."""
    CHECKS[partner](ppl, MODELS[model])


def documented(page):
    """Whether each pair of a model and a partner runs, according to the manual's tables."""
    claims, header = {}, []
    for line in page.read_text().splitlines():
        cells = [cell.strip(" `").replace("<br>", "") for cell in line.strip("|").split("|")]
        if cells[0] == "Model":
            header = cells[1:]
        elif cells[0] in MODELS:
            claims |= {(cells[0], x): y != REFUSED for x, y in zip(header, cells[1:], strict=True)}
    return claims
