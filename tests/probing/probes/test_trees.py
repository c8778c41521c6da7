import numpy as np
import xgboost
from sklearn.utils.class_weight import compute_sample_weight

from probing.probes import binning
from probing.probes.columns import fit_columns
from probing.probes.trees import XGBoostProbe
from tests.probing.probes.data import activations, leave_one_out


def test_the_shared_sort_gives_each_fold_the_quantiles_of_its_own_rows(monkeypatch):
    monkeypatch.setattr(binning, "SORTED_VALUES", 3000)
    X, _, datasets = activations()
    trained = leave_one_out(datasets).T > 0
    for rows, found in zip(trained, binning.fold_quantiles(X, trained, 16), strict=True):
        np.testing.assert_array_equal(found, np.quantile(X[rows], np.linspace(0, 1, 16), axis=0, method="lower"))


def test_folds_equal_plain_xgboost_when_every_value_has_its_own_bin(monkeypatch):
    monkeypatch.setattr(binning, "BATCH_VALUES", 2000)
    monkeypatch.setattr(binning, "FOLDS_PER_SORT", 3)
    X, y, datasets = activations(rows=240)
    scores = fit_columns(XGBoostProbe(n_estimators=10), X, y, leave_one_out(datasets)).scores(X)
    for fold in range(4):
        rows = datasets != fold
        plain = xgboost.XGBClassifier(n_estimators=10, base_score=0.5)
        plain.fit(X[rows], y[rows], sample_weight=compute_sample_weight("balanced", y[rows]))
        np.testing.assert_allclose(scores[:, fold], plain.predict(X, output_margin=True), atol=1e-5)


def test_held_out_features_and_labels_change_nothing_in_their_fold():
    X, y, datasets = activations(rows=800, width=6)
    held_out = datasets == 2
    changed = np.where(held_out[:, None], X * 3 + 1, X), np.where(held_out, 1 - y, y)
    first, second = (
        fit_columns(XGBoostProbe(n_estimators=5), *data, leave_one_out(datasets)).scores(X)
        for data in ((X, y), changed)
    )
    assert (first == second).all(axis=0).tolist() == [False, False, True, False]
