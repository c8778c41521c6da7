"""The default detector's probe: one ridge discriminant for each feature, averaged."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from extract.errors import InputError
from extract.progress import tracked
from probing.blocks import FeatureBlocks
from probing.probes.base import Probe, require_positive
from probing.probes.features import Features, as_features, require_finite, row_blocks
from probing.probes.ridge import Cells, ridge_lines

LOGIT_SCALE = 2.5
"""Turns the members' mean into a logit. It is fixed, as a scale fitted to training scores is overconfident."""


class EnsembleProbe(Probe):
    """The mean of one linear discriminant per block of `FeatureBlocks`. A plain matrix is one block.

    `ridge` is added to the covariance of the standardised features. `dataset_penalty` multiplies the part of that
    covariance which lies between datasets of one class. `mixed_weight` is the extra weight of a dataset that holds
    both classes, as the difference between them is not confounded with its style. One block is in memory at a time.
    """

    takes_blocks = True

    coef_: np.ndarray
    """(1, d), on the raw blocks side by side."""
    intercept_: np.ndarray
    """(1,)"""
    blocks_: list[str]
    """The names of the blocks, in the order of `coef_`. Empty after training on a plain matrix."""

    def __init__(self, ridge: float = 0.5, dataset_penalty: float = 2.0, mixed_weight: float = 3.0) -> None:
        self.ridge = ridge
        self.dataset_penalty = dataset_penalty
        self.mixed_weight = mixed_weight

    def fit_columns(self, X: Any, y: np.ndarray, weights: np.ndarray, datasets: Any = None) -> list[Self]:
        require_positive(ridge=self.ridge, dataset_penalty=self.dataset_penalty)
        if not 0 <= self.mixed_weight < np.inf:
            raise InputError(f"mixed_weight must be a finite number, zero or more, not {self.mixed_weight!r}.")
        cells = Cells(y.T, weights.T.astype(np.float64, order="C"), _dataset_codes(datasets, len(y)), self.mixed_weight)
        names = _names(X)
        blocks = tracked(_dense_blocks(X), "Fitting", len(names) or 1, "features")
        lines = [ridge_lines(block, cells, self.ridge, self.dataset_penalty) for block in blocks]
        coefficients = LOGIT_SCALE / len(lines) * np.hstack([coefficient for coefficient, _ in lines])
        intercepts = LOGIT_SCALE * np.mean([intercept for _, intercept in lines], axis=0)
        return [
            self.fitted_copy(len(coefficient), coef_=coefficient[None], intercept_=intercept[None], blocks_=names)
            for coefficient, intercept in zip(coefficients, intercepts, strict=True)
        ]

    @staticmethod
    def joint_logits(probes: Sequence["EnsembleProbe"], X: Any) -> np.ndarray:
        """(n, k) logits of probes that were fitted on the same features, loading each block once."""
        names, width = probes[0].blocks_, probes[0].n_features_in_
        if np.shape(X)[1:] != (width,) or (names and _names(X) not in ([], names)):
            raise InputError(
                f"The probe was trained on {width} features {names or ''}, not on {np.shape(X)} {_names(X) or ''}."
            )
        coefficients = np.vstack([probe.coef_ for probe in probes]).T
        logits = np.tile(np.concatenate([probe.intercept_ for probe in probes]), (np.shape(X)[0], 1))
        for block in _dense_blocks(X):
            own, coefficients = np.split(coefficients, [block.shape[1]])
            for rows in row_blocks(block):
                logits[rows] += block[rows] @ own
        return logits

    def _logits(self, X: Features) -> np.ndarray:
        return self.joint_logits([self], X)[:, 0]

    def _scorable(self, X: Any) -> Features:
        check_is_fitted(self)
        return X if isinstance(X, FeatureBlocks) else super()._scorable(X)

    def _validated(self, X: Any, reset: bool) -> Features:
        return X if isinstance(X, FeatureBlocks) else super()._validated(X, reset)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = False
        return tags


def _names(X: Any) -> list[str]:
    return list(X.widths) if isinstance(X, FeatureBlocks) else []


def _dense_blocks(X: Any) -> Iterator[np.ndarray]:
    for name, block in X.items() if isinstance(X, FeatureBlocks) else [("this matrix", X)]:
        if sparse.issparse(block):
            raise InputError(f"The ensemble probe needs dense features, and {name} is sparse. Use the logistic probe.")
        block = as_features(block)
        require_finite(block)
        yield block


def _dataset_codes(datasets: Any, rows: int) -> np.ndarray:
    """(n,) a number for each row's dataset. With none given, all rows are of one."""
    if datasets is None:
        return np.zeros(rows, dtype=int)
    if np.shape(datasets) != (rows,):
        raise InputError(f"There are {rows} rows, but the datasets have shape {np.shape(datasets)}.")
    return pd.factorize(np.asarray(datasets), use_na_sentinel=False)[0]
