"""Print the tables of docs/pairings.md. It stops at a pairing that fails its check."""

import re

from tests import zoo
from tests.pairings import MODELS, REFUSED, TABLES, WORKS, check


def mark(model, partner):
    try:
        check(zoo.driver("pyro"), model, partner)
    except ValueError:
        return REFUSED
    return WORKS


for title, partners in TABLES.items():
    names = [re.sub("(?<=.)(?=[A-Z][a-z])", "<br>", name) for name in partners]
    print(f"\n## {title}\n\n| Model | {' | '.join(names)} |\n|---{'|:-:' * len(names)}|")
    for model in MODELS:
        print(f"| `{model}` | {' | '.join(mark(model, x) for x in partners)} |")
