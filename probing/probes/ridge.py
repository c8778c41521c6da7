"""Ridge discriminants that distrust what tells datasets apart, for many folds at once and with no d x d matrix."""

import warnings
from collections.abc import Callable

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from probing.probes.features import row_blocks
from probing.probes.weights import balanced

HALF_TRUST_ROWS = 50
"""A cell of this many rows has half the weight of a very large one."""
CONSTANT_SHARE = 1e-10
CENTRING_ROWS = 1024
TOLERANCE = 1e-4
MOST_STEPS = 1000


class Cells:
    """The training rows of k fits, in cells of one dataset and one class. Arrays are (k, n)."""

    def __init__(self, positive: np.ndarray, weights: np.ndarray, datasets: np.ndarray, mixed_weight: float) -> None:
        fits, count = len(weights), datasets.max() + 1
        self._cell = (np.arange(fits)[:, None] * count + datasets) * 2 + positive
        self._shape = (fits, count, 2)
        sizes = self._sums(weights)
        totals = _trust(sizes) + mixed_weight * _trust(sizes.min(axis=2, keepdims=True))
        self.weights = balanced(weights * _over(totals, sizes).ravel()[self._cell], positive)
        """Each fit's sum to one, half in each class."""
        self.weights /= self.weights.sum(axis=1, keepdims=True)
        self.contrast = self.weights * np.where(positive, 2, -2)
        """Its product with a feature is the difference between the class means."""
        self._totals = self._sums(self.weights)

    def spread(self, scores: np.ndarray, dataset_penalty: float) -> np.ndarray:
        """Half the gradient of the scores' variance inside cells plus the penalised variance between them."""
        sums = self._sums(self.weights * scores)
        cell_means, class_means = _over(sums, self._totals), 2 * sums.sum(axis=1, keepdims=True)
        shifts = dataset_penalty * (cell_means - class_means) - cell_means
        return self.weights * (scores + shifts.ravel()[self._cell])

    def _sums(self, values: np.ndarray) -> np.ndarray:
        """(k, datasets, 2)"""
        return np.bincount(self._cell.ravel(), values.ravel(), np.prod(self._shape)).reshape(self._shape)


def ridge_lines(X: np.ndarray, cells: Cells, ridge: float, dataset_penalty: float) -> tuple[np.ndarray, np.ndarray]:
    """Coefficients (k, d) and intercepts (k,) that put the means of well separated classes near -1 and +1."""
    centred, origin = _centred(X)
    mean, variance, difference = _moments(centred, cells)
    inverse_scale = _over(np.ones(1), np.sqrt(variance))

    def covariance_times(directions: np.ndarray) -> np.ndarray:
        scores = (directions * inverse_scale).astype(np.float32) @ centred.T
        spread = cells.spread(scores, dataset_penalty).astype(np.float32)
        return spread @ centred * inverse_scale + ridge * directions

    coefficients = _conjugate_gradients(covariance_times, difference * inverse_scale) * inverse_scale
    # Without the 1, a feature that barely separates the classes would have its noise magnified.
    coefficients *= 2 / (1 + _dots(coefficients, difference))
    return coefficients, -_dots(coefficients, mean + origin)[:, 0]


def _centred(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """X less an origin, in float32. The origin changes no fit: it only keeps large means from costing precision."""
    origin = np.median(X[:: max(1, len(X) // CENTRING_ROWS)], axis=0)
    return (X - origin).astype(np.float32, copy=False), origin


def _moments(X: np.ndarray, cells: Cells) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each fit's (k, d) mean, variance and difference of class means. A constant feature's variance is exactly 0."""
    mean, square, difference = np.zeros((3, len(cells.weights), X.shape[1]))
    for rows in row_blocks(X):
        block = X[rows].astype(np.float64)
        mean += cells.weights[:, rows] @ block
        square += cells.weights[:, rows] @ block**2
        difference += cells.contrast[:, rows] @ block
    variance = square - mean**2
    return mean, np.where(variance > CONSTANT_SHARE * square, variance, 0), difference


def _conjugate_gradients(times: Callable[[np.ndarray], np.ndarray], targets: np.ndarray) -> np.ndarray:
    """Solve times(x) = targets for each row of (k, d). A row stops by itself, so that the others do not affect it."""
    solution, residual, direction = np.zeros_like(targets), targets, targets
    error = _dots(residual, residual)
    enough = TOLERANCE**2 * error
    for _ in range(MOST_STEPS):
        if not (unfinished := error > enough).any():
            return solution
        image = times(direction)
        step = _over(error * unfinished, _dots(direction, image))
        solution, residual = solution + step * direction, residual - step * image
        previous, error = error, _dots(residual, residual)
        direction = residual + _over(error * unfinished, previous) * direction
    warnings.warn(f"A fit did not converge in {MOST_STEPS} steps. A higher ridge helps.", ConvergenceWarning, 2)
    return solution


def _trust(rows: np.ndarray) -> np.ndarray:
    return rows / (rows + HALF_TRUST_ROWS)


def _dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left * right).sum(axis=1, keepdims=True)


def _over(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """The quotient, or 0 where there is nothing to divide by."""
    return numerator / np.where(denominator > 0, denominator, np.inf)
