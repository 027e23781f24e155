"""The rates at which parallel tempering swaps, by enumeration. It shares no code with the package.

A rung is an array of log masses, with an entry for each state in `graph.table()`.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy.special import softmax


def geometric_rungs(graph, betas):
    """From uniform discrete units, and Normal ones with their own distributions, to the graph."""
    table = graph.table()
    normals = [(name, units) for name, units in graph.layers.items() if units.kind == "normal"]
    reference = sum(units.log_prob(table.values[name]) for name, units in normals)
    return [(1 - beta) * reference + beta * table.log_masses for beta in betas]


def path_rungs(graph, path, betas):
    """From the first params' own independent units, through each in turn, to the graph."""
    graphs = [*map(graph.with_params, path), graph]
    nodes = [x.table().log_masses for x in (replace(graphs[0], weights={}, extra=None), *graphs)]
    places = np.linspace(0, 1, len(nodes))
    return [np.dot([np.interp(b, places, x) for x in np.eye(len(nodes))], nodes) for b in betas]


def swap_rates(graph, rungs, sites=None):
    """For each gap, the mean of min(1, p(y) q(x) / p(x) q(y)), with x from p and y from q.

    The test of a swap sees only `sites`, if they are given. The others are summed out.
    """
    values = graph.table().values
    seen = np.concatenate([values[name] for name in sites or values], axis=1)
    cells = np.unique(seen, axis=0, return_inverse=True)[1].ravel()
    probs = [np.bincount(cells, softmax(rung)) for rung in rungs]
    return np.array([np.minimum(np.outer(p, q), np.outer(q, p)).sum() for p, q in pairwise(probs)])
