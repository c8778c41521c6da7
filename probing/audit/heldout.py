"""Held-out scores when successes are so rare that some folds have none to learn from."""

from typing import Any

import numpy as np

from probing.probes.columns import fit_columns


def trainable_scores(probe: Any, X: Any, labels: np.ndarray, train: np.ndarray, test: np.ndarray) -> np.ndarray:
    """(n, k) scores of each column's test rows. They are NaN where its training rows do not hold both classes."""
    usable = train[labels == 1].any(axis=0) & train[labels == 0].any(axis=0) & test.any(axis=0)
    scores = np.full(test.shape, np.nan)
    if usable.any():
        scores[:, usable] = fit_columns(probe, X, labels.astype(int), train[:, usable]).scores(X, test[:, usable])
    return scores
