"""Probes whose logit is a weighted sum of the features."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from scipy import sparse

from probing.probes.base import Probe
from probing.probes.features import Features, row_blocks, unit_rows


class LinearProbe(Probe):
    """logit = x . coef_ + intercept_, where x is a raw dense row, or a sparse row scaled to unit length."""

    coef_: np.ndarray
    """(1, d)"""
    intercept_: np.ndarray
    """(1,)"""
    scale_: np.ndarray
    """(d,) what training divided each feature by, so `coef_ * scale_` is comparable across features."""
    unit_rows_: bool
    """Whether rows are scaled to unit length, as they are by a probe that was trained on sparse features."""

    def contributions(self, X: Any) -> Features:
        """(n, d) each feature's part of the logit, sparse if X is. A row's sum plus `intercept_` is its logit."""
        X = self._scorable(X).astype(np.float64)
        X = unit_rows(X) if self.unit_rows_ else X
        if not sparse.issparse(X):
            return X * self.coef_
        X.data *= self.coef_[0, X.indices]
        return X

    def _logits(self, X: Features) -> np.ndarray:
        return linear_logits([self], X)[:, 0]

    def _fitted_line(self, X: Features, coef: np.ndarray, intercept: float, scale: np.ndarray, **state: Any) -> Self:
        return self.fitted_copy(
            X.shape[1],
            coef_=coef[None],
            intercept_=np.array([intercept], dtype=np.float64),
            scale_=scale,
            unit_rows_=sparse.issparse(X),
            **state,
        )


def linear_logits(probes: Sequence[LinearProbe], X: Features) -> np.ndarray:
    """(n, k) logits of probes that scale rows alike, in one product. Float64, because large means cancel."""
    coefficients = np.stack([probe.coef_[0] for probe in probes], axis=1)
    logits = np.empty((X.shape[0], len(probes)))
    for rows in row_blocks(X):
        block = X[rows].astype(np.float64, copy=False)
        logits[rows] = (unit_rows(block) if probes[0].unit_rows_ else block) @ coefficients
    logits += np.concatenate([probe.intercept_ for probe in probes])
    return logits
