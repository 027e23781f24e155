"""scikit-learn transformers for the RBM, the DBM, sparse coding and PSD."""

from __future__ import annotations

import importlib
import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Self

import numpy as np

from ebmppl.arrays import to_numpy
from ebmppl.errors import check_choice, check_positive

try:
    from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
    from sklearn.neural_network import BernoulliRBM
    from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data
except ImportError as error:
    raise ImportError(
        'ebmppl.sklearn needs scikit-learn 1.6 or later. In a clone, run: pip install ".[sklearn]"'
    ) from error

__all__ = ["DBM", "PSD", "RBM", "SparseCoding", "from_bernoulli_rbm"]

_HOSTS = ["numpyro", "pyro"]


class _Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator, ABC):
    """The base of the transformers, which trains a model by `ebm.fit` and returns its codes.

    The params are held in NumPy, so that it pickles and copies as any estimator does.
    """

    def __init__(
        self,
        num_epochs: int,
        batch_size: int,
        learning_rate: float | None,
        host: str | None,
        random_state: Any,
    ) -> None:
        self.num_epochs, self.batch_size, self.learning_rate = num_epochs, batch_size, learning_rate
        self.host, self.random_state = host, random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        X, ebm = validate_data(self, X, dtype=[np.float64, np.float32]), _on(self.host)
        options = self._options(ebm, X)
        result = ebm.fit(
            self._unfitted_model(ebm),
            self._rows(X),
            num_epochs=self.num_epochs,
            batch_size=self.batch_size,
            learning_rate=self.learning_rate,
            seed=int(check_random_state(self.random_state).randint(2**31)),
            progress_bar=False,
            **options,
        )
        self.params_ = {name: np.array(to_numpy(x)) for name, x in result.params.items()}
        self.history_ = result.history
        return self

    def transform(self, X: Any) -> np.ndarray:
        X = self._checked(X)
        return to_numpy(self._codes(_on(self.host), self._rows(X))).astype(X.dtype)

    @property
    def model_(self) -> Any:
        """The fitted model, for `run_chains` and the rest of the host's module."""
        check_is_fitted(self, "params_")
        return _on(self.host).with_params(self._unfitted_model(_on(self.host)), self.params_)

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _checked(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "params_")
        return validate_data(self, X, dtype=[np.float64, np.float32], reset=False)

    @abstractmethod
    def _options(self, ebm: ModuleType, X: np.ndarray) -> dict[str, Any]:
        """Learn what `_rows` needs, and return further arguments for `fit`."""

    @abstractmethod
    def _rows(self, X: np.ndarray) -> np.ndarray:
        """Convert `X` to the rows that the model takes."""

    @abstractmethod
    def _unfitted_model(self, ebm: ModuleType) -> Any: ...

    @abstractmethod
    def _codes(self, ebm: ModuleType, rows: np.ndarray) -> Any: ...


class _Boltzmann(_Transformer):
    """The base of the RBM and the DBM, whose visible units are Bernoulli or Normal."""

    visible: str

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-likelihood, or a bound on it, with grey levels sampled from a fixed seed."""
        ebm, rows = _on(self.host), self._rows(self._checked(X))
        rows = ebm.binarize(0, rows) if self.visible_ == "bernoulli" else rows
        found = ebm.log_likelihood(self.model_, rows, seed=0, progress_bar=False)
        return found.value - float(np.log(self.scale_).sum())

    def _options(self, ebm: ModuleType, X: np.ndarray) -> dict[str, Any]:
        check_choice("visible", self.visible, ["auto", "bernoulli", "normal"])
        found = "bernoulli" if _are_grey_levels(X) else "normal"
        self.visible_ = found if self.visible == "auto" else self.visible
        if self.visible_ == "bernoulli":
            self.mean_, self.scale_ = np.zeros(X.shape[1]), np.ones(X.shape[1])
            return {"preprocess": ebm.binarize}
        self.mean_, self.scale_ = X.mean(0), np.where(np.ptp(X, axis=0) > 0, X.std(0), 1.0)
        return {}

    def _rows(self, X: np.ndarray) -> np.ndarray:
        if self.visible_ == "bernoulli" and not _are_grey_levels(X):
            raise ValueError(
                f"The visible units are Bernoulli, so X must lie between 0 and 1, but it ranges "
                f'from {X.min():g} to {X.max():g}. Scale it, or set visible="normal".'
            )
        return (X - self.mean_) / self.scale_


class RBM(_Boltzmann):
    """A restricted Boltzmann machine. `transform` gives the means of its hidden units.

    Args:
        n_components: the number of hidden units.
        visible: "bernoulli", for data between 0 and 1, which are read as grey levels; "normal",
            for a `GaussianRBM` on standardized columns; or "auto", which goes by the data's range.
        num_epochs, batch_size, learning_rate: as for `ebm.fit`.
        host: "numpyro" or "pyro"; by default the first of those that is installed.
        random_state: as everywhere in scikit-learn.

    Attributes:
        components_: the weights, with a row for each hidden unit.
        params_, history_: as in `ebm.fit`'s result.
        model_: the fitted model. It takes (X − `mean_`) / `scale_`.
    """

    def __init__(
        self,
        n_components: int = 256,
        *,
        visible: str = "auto",
        num_epochs: int = 10,
        batch_size: int = 100,
        learning_rate: float | None = None,
        host: str | None = None,
        random_state: Any = None,
    ) -> None:
        super().__init__(num_epochs, batch_size, learning_rate, host, random_state)
        self.n_components, self.visible = n_components, visible

    @property
    def components_(self) -> np.ndarray:
        return self.params_["W"].T

    def _unfitted_model(self, ebm: ModuleType) -> Any:
        kind = ebm.models.RBM if self.visible_ == "bernoulli" else ebm.models.GaussianRBM
        return kind(self.n_features_in_, self.n_components)

    def _codes(self, ebm: ModuleType, rows: np.ndarray) -> Any:
        return ebm.decode(self.model_, {"v": rows})["h"]  # which, unlike encode, takes grey levels


class DBM(_Boltzmann):
    """A deep Boltzmann machine, trained jointly. `transform` gives its top layer's means.

    Args:
        hidden_layer_sizes: the number of units in each hidden layer, from the bottom up.
        visible, num_epochs, batch_size, learning_rate, host, random_state: as for `RBM`.

    Attributes:
        components_: the top weights, with a row for each top unit.
        params_, history_, model_: as for `RBM`.
    """

    def __init__(
        self,
        hidden_layer_sizes: Sequence[int] = (256, 64),
        *,
        visible: str = "auto",
        num_epochs: int = 10,
        batch_size: int = 100,
        learning_rate: float | None = None,
        host: str | None = None,
        random_state: Any = None,
    ) -> None:
        super().__init__(num_epochs, batch_size, learning_rate, host, random_state)
        self.hidden_layer_sizes, self.visible = hidden_layer_sizes, visible

    @property
    def components_(self) -> np.ndarray:
        return self.params_[f"W{len(self.hidden_layer_sizes)}"].T

    def _unfitted_model(self, ebm: ModuleType, visible: str | None = None) -> Any:
        sizes = [self.n_features_in_, *self.hidden_layer_sizes]
        return ebm.models.DBM(sizes, visible=visible or self.visible_)

    def _codes(self, ebm: ModuleType, rows: np.ndarray) -> Any:
        """The top layer's means, found with Normal visible units.

        Those give the hidden units the same field as Bernoulli ones, and may hold grey levels.
        """
        model = ebm.with_params(self._unfitted_model(ebm, "normal"), self.params_)
        return ebm.encode(model, rows)[f"h{len(self.hidden_layer_sizes)}"]


class SparseCoding(_Transformer):
    """Sparse coding with unit atoms. `transform` minimizes ½|x − mean_ − h D|² + alpha |h|₁.

    Args:
        n_components: the number of atoms.
        alpha: the penalty, in the data's own units.
        num_epochs, batch_size, learning_rate, host, random_state: as for `RBM`.

    Attributes:
        components_: the dictionary D, with a row for each atom.
        params_, history_: as in `ebm.fit`'s result.
        model_: the fitted model. It takes (X − `mean_`) / `scale_`.
    """

    def __init__(
        self,
        n_components: int = 256,
        *,
        alpha: float = 1.0,
        num_epochs: int = 10,
        batch_size: int = 100,
        learning_rate: float | None = None,
        host: str | None = None,
        random_state: Any = None,
    ) -> None:
        super().__init__(num_epochs, batch_size, learning_rate, host, random_state)
        self.n_components, self.alpha = n_components, alpha

    @property
    def components_(self) -> np.ndarray:
        return self.params_["D"]

    def transform(self, X: Any) -> np.ndarray:
        return super().transform(X) * self.scale_

    def inverse_transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "params_")
        return np.asarray(X) @ self.components_ + self.mean_

    def _options(self, ebm: ModuleType, X: np.ndarray) -> dict[str, Any]:
        self.mean_, self.scale_ = X.mean(0), float(X.var(0).mean() ** 0.5) or 1.0
        return {"guide": self._guide(ebm)}

    def _rows(self, X: np.ndarray) -> np.ndarray:
        return (X - self.mean_) / self.scale_

    def _unfitted_model(self, ebm: ModuleType) -> Any:
        prior_scale = self.scale_ / check_positive("alpha", self.alpha)
        return ebm.models.SparseCoding(
            self.n_features_in_, self.n_components, prior_scale=prior_scale
        )

    def _guide(self, ebm: ModuleType) -> Any:
        return ebm.MAPGuide(self._unfitted_model(ebm))

    def _codes(self, ebm: ModuleType, rows: np.ndarray) -> Any:
        return ebm.encode(self.model_, rows, ebm.with_params(self._guide(ebm), self.params_))["h"]


class PSD(SparseCoding):
    """Predictive sparse decomposition: `SparseCoding`, with codes from one pass of an encoder."""

    def _guide(self, ebm: ModuleType) -> Any:
        return ebm.PSDGuide(self._unfitted_model(ebm))


def from_bernoulli_rbm(estimator: BernoulliRBM, host: str | None = None) -> Any:
    """Convert a fitted `sklearn.neural_network.BernoulliRBM` to a `models.RBM` with its params.

    Args:
        estimator: the fitted estimator.
        host: "numpyro" or "pyro"; by default the first of those that is installed.
    """
    if not isinstance(estimator, BernoulliRBM):
        raise TypeError(f"estimator must be a BernoulliRBM, but it is {estimator!r:.60}.")
    check_is_fitted(estimator)
    ebm, W = _on(host), estimator.components_.T
    params = {"W": W, "b": estimator.intercept_visible_, "c": estimator.intercept_hidden_}
    return ebm.with_params(ebm.models.RBM(*W.shape), params)


def _on(host: str | None) -> ModuleType:
    """Import ebmppl's module for `host`, or by default for the first host that is installed."""
    host = host or next((name for name in _HOSTS if importlib.util.find_spec(name)), _HOSTS[0])
    check_choice("host", host, _HOSTS)
    return importlib.import_module(f"ebmppl.{host}")


def _are_grey_levels(X: np.ndarray) -> bool:
    return bool(X.min() >= 0 and X.max() <= 1)
