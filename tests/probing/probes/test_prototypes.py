import numpy as np
import pytest
from scipy import sparse
from sklearn.preprocessing import normalize

from probing.probes.columns import fit_columns
from probing.probes.prototypes import MeanDifferenceProbe, PrototypeProbe
from tests.probing.probes.data import activations, leave_one_out, sae_features

pytestmark = pytest.mark.parametrize("make", [activations, sae_features, lambda: activations(rows=60, width=150)])


def folds(probe, make):
    """For each fold: its scores, all rows as dense float64, and its training rows and labels."""
    X, y, datasets = make()
    scores = fit_columns(probe, X, y, leave_one_out(datasets)).scores(X)
    X = normalize(X.astype(np.float64)).toarray() if sparse.issparse(X) else X.astype(np.float64)
    return [(scores[:, fold], X, X[datasets != fold], y[datasets != fold]) for fold in range(4)]


def test_lpm_is_half_the_difference_of_two_squared_mahalanobis_distances(make):
    for scores, X, train, y in folds(PrototypeProbe(), make):
        (rows, width), covariance = train.shape, np.cov(train.T)
        precision = width * np.linalg.inv((rows - 1) * covariance + np.trace(covariance) * np.eye(width))
        offsets = [X - train[y == label].mean(axis=0) for label in (0, 1)]
        benign, malicious = ((offset @ precision * offset).sum(axis=1) for offset in offsets)
        np.testing.assert_allclose(scores, (benign - malicious) / 2, atol=1e-3 * np.abs(scores).max())


def test_mean_difference_is_the_log_odds_of_two_normal_curves_along_that_difference(make):
    for scores, X, train, y in folds(MeanDifferenceProbe(), make):
        direction = train[y == 1].mean(axis=0) - train[y == 0].mean(axis=0)
        benign, malicious = train[y == 0] @ direction, train[y == 1] @ direction
        distances = (X @ direction - benign.mean()) ** 2 - (X @ direction - malicious.mean()) ** 2
        np.testing.assert_allclose(scores, distances / (benign.var() + malicious.var()), atol=1e-5)
