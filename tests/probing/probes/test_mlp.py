import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from probing.probes.mlp import DANNProbe, MLPProbe
from tests.probing.probes.data import activations

SMALL = {"hidden": (32, 16), "learning_rate": 0.005}


def test_the_mlp_learns_what_no_line_can():
    X = np.random.default_rng(0).normal(size=(900, 4))
    y = X[:, 0] * X[:, 1] > 0
    assert MLPProbe(**SMALL).fit(X[:600] * 100 + 5000, y[:600]).score(X[600:] * 100 + 5000, y[600:]) > 0.9


def test_a_seed_fixes_the_fit_and_leaves_torchs_generator_alone():
    X, y, _ = activations(rows=100)
    state = torch.get_rng_state()
    with torch.no_grad():
        fits = [MLPProbe(**SMALL, max_epochs=2, random_state=seed).fit(X, y) for seed in (0, 0, 1)]
    first, same, other = (fit.decision_function(X) for fit in fits)
    assert (first == same).all() and (first != other).any()
    assert torch.equal(state, torch.get_rng_state())


def test_the_domain_head_makes_the_network_lean_less_on_a_feature_that_names_the_dataset():
    generator = np.random.default_rng(0)
    datasets = np.arange(1500) % 2
    y = generator.random(1500) < np.where(datasets, 0.8, 0.2)
    X = np.column_stack([1.5 * y + generator.normal(size=1500), datasets + 0.1 * generator.normal(size=1500)])

    def dataset_auc_among_positives(probe):
        return roc_auc_score(datasets[y], probe.fit(X, y, datasets=datasets).decision_function(X[y]))

    assert dataset_auc_among_positives(DANNProbe(**SMALL, domain_weight=2)) < 0.7
    assert dataset_auc_among_positives(MLPProbe(**SMALL)) > 0.8


def test_dann_without_datasets_says_that_it_is_the_mlp():
    X, y, _ = activations(rows=100)
    with pytest.warns(UserWarning, match="plain MLP"):
        dann = DANNProbe(**SMALL, max_epochs=2).fit(X, y)
    np.testing.assert_array_equal(dann.predict_proba(X), MLPProbe(**SMALL, max_epochs=2).fit(X, y).predict_proba(X))
