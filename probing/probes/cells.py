"""How the default detector weighs its training rows: in cells of one dataset and one class."""

import numpy as np

from probing.probes.weights import balanced

HALF_TRUST_ROWS = 50
"""A cell of this many rows has half the weight of a very large one."""


class Cells:
    """The training rows of k fits. Arrays are (k, n)."""

    def __init__(self, positive: np.ndarray, weights: np.ndarray, datasets: np.ndarray, mixed_weight: float) -> None:
        fits, count = len(weights), datasets.max() + 1
        self.positive, self.datasets = positive, datasets
        self._cell = (np.arange(fits)[:, None] * count + datasets) * 2 + positive
        self._shape = (fits, count, 2)
        sizes = self._sums(weights)
        totals = _trust(sizes) + mixed_weight * _trust(sizes.min(axis=2, keepdims=True))
        self.weights = balanced(weights * quotient(totals, sizes).ravel()[self._cell], positive)
        """Each fit's sum to one, half in each class."""
        self.weights /= self.weights.sum(axis=1, keepdims=True)
        self.contrast = self.weights * np.where(positive, 2, -2)
        """Its product with a feature is the difference between the class means."""
        self.totals = self._sums(self.weights)
        """(k, datasets, 2) each cell's weight."""

    def spread(self, scores: np.ndarray, dataset_penalty: float) -> np.ndarray:
        """Half the gradient of the scores' variance inside cells plus the penalised variance between them."""
        sums = self._sums(self.weights * scores)
        cell_means, class_means = quotient(sums, self.totals), 2 * sums.sum(axis=1, keepdims=True)
        shifts = dataset_penalty * (cell_means - class_means) - cell_means
        return self.weights * (scores + shifts.ravel()[self._cell])

    def _sums(self, values: np.ndarray) -> np.ndarray:
        """(k, datasets, 2)"""
        return np.bincount(self._cell.ravel(), values.ravel(), np.prod(self._shape)).reshape(self._shape)


def quotient(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """The quotient, or 0 where there is nothing to divide by."""
    return numerator / np.where(denominator > 0, denominator, np.inf)


def _trust(rows: np.ndarray) -> np.ndarray:
    return rows / (rows + HALF_TRUST_ROWS)
