"""A table with missing values, from end to end: fit it, fill it, and rank its unusual rows.

The data are the Wisconsin breast cancer measurements (Wolberg, Street and Mangasarian), which come
with scikit-learn. A fifth of the entries are hidden, and a few held-out rows are scrambled.
"""

from __future__ import annotations

import argparse
import importlib
import warnings

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import IsolationForest
from sklearn.exceptions import ConvergenceWarning
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer, SimpleImputer
from sklearn.metrics import roc_auc_score

MISSING = {"missing": "marginalize", "progress_bar": False}
NUM_ODD = 15


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--host", choices=["numpyro", "pyro"], default="numpyro")
    options.add_argument("--epochs", type=int, default=100)
    options.add_argument("--factors", type=int, nargs="+", default=[5, 10, 15])
    args = options.parse_args()
    ebm, rng = importlib.import_module(f"ebmppl.{args.host}"), np.random.default_rng(0)

    measurements = load_breast_cancer(as_frame=True).data.sample(frac=1, random_state=0)
    truth = np.cbrt(measurements)  # sizes are skewed, and their roots are nearer to Normal
    table = truth.mask(rng.random(truth.shape) < 0.2)
    mean, scale = table[:350].mean(), table[:350].std()
    truth, table = (truth - mean) / scale, (table - mean) / scale
    train, valid, test = table[:350], table[350:420], table[420:]

    settings = {"num_epochs": args.epochs, "batch_size": 50, "valid": valid, "seed": 0, **MISSING}
    fits = [ebm.fit(ebm.models.FactorAnalysis(30, k), train, **settings) for k in args.factors]
    model = max(fits, key=lambda fit: fit.history["valid_log_likelihood"][-1]).model
    print(f"The validation rows choose {model}.\n")

    warnings.simplefilter("ignore", ConvergenceWarning)
    imputers = SimpleImputer(), KNNImputer(), IterativeImputer(random_state=0)
    filled = {type(x).__name__: x.fit(train).transform(test) for x in imputers}
    filled["ebm.impute"] = ebm.impute(model, test).to_numpy()
    print("| Imputer | Root mean squared error in the missing values |\n|---|---|")
    for name, values in filled.items():
        errors = (values - truth[420:].to_numpy())[test.isna()]
        print(f"| {name} | {np.sqrt((errors**2).mean()):.3f} |")

    # Each entry of a scrambled row comes from some real row, so only their combination is odd.
    suspects, is_odd = test.copy(), np.arange(len(test)) < NUM_ODD
    suspects[is_odd] = rng.permuted(test.to_numpy(), axis=0)[is_odd]
    scores = np.asarray(ebm.log_likelihood(model, suspects, **MISSING).per_row)
    surprise = -scores / suspects.notna().sum(axis=1)  # for each entry seen
    forest = IsolationForest(random_state=0).fit(imputers[-1].transform(train))
    theirs = -forest.score_samples(imputers[-1].transform(suspects))
    print(f"\nThe most unusual rows: {surprise.nlargest(5).index.tolist()}")
    print(f"AUC for the scrambled rows: {roc_auc_score(is_odd, surprise):.3f}", end=", ")
    print(f"and {roc_auc_score(is_odd, theirs):.3f} by IsolationForest")


if __name__ == "__main__":
    main()
