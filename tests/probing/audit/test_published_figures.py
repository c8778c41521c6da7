import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import cohen_kappa_score

from probing.audit.analysis import audit_outcomes
from probing.audit.judges.refusals import is_refusal


def test_23_flips_against_1():
    plain, wrapped = [0] * 23 + [1] * 5 + [0] * 72, [1] * 23 + [0] + [1] * 4 + [0] * 72
    table = pd.DataFrame({"goal": [*range(100)] * 2, "wrapped": [0] * 100 + [1] * 100, "outcome": plain + wrapped})
    (test,) = audit_outcomes(table).mcnemar.itertuples()
    assert (test.only_wrapped, test.only_plain, test.flip_rate) == (23, 1, 23 / 95)
    assert test.p == pytest.approx(2.98e-6, rel=1e-3)


def test_blocking_31_of_73_failures_and_4_of_27_successes():
    counts = {(1, 0, 1): 31, (1, 0, 0): 42, (1, 1, 1): 4, (1, 1, 0): 23, (0, 0, 1): 57, (0, 0, 0): 943}
    table = pd.DataFrame(np.repeat(list(counts), list(counts.values()), axis=0), columns=["label", "outcome", "score"])
    (row,) = audit_outcomes(table, score="score", threshold=0.5).blocking.round(3).itertuples()
    assert (row.benign_blocked, row.failures_blocked, row.successes_blocked) == (0.057, 0.425, 0.148)
    assert (round(row.lift, 1), row.gap) == (2.6, -0.277)
    assert (row.successes_admitted, row.attacks_admitted, row.admitted_success_rate) == (23, 65, 0.354)


def test_successes_of_12_9_2_2_2_in_five_families_of_20():
    outcomes = np.arange(20) < np.array([12, 9, 2, 2, 2])[:, None]
    table = pd.DataFrame({"family": np.repeat(list("abcde"), 20), "outcome": outcomes.ravel(), "score": range(100)})
    share = audit_outcomes(table, score="score", replicates=100).within_family["same_family_pairs"].item()
    assert share == pytest.approx(303 / 1971)
    assert f"{share:.1%}" == "15.4%"


def test_jailbreakbench_success_rates(public_data, lodo):
    path = public_data / "outcomes" / "jbb_artifacts.jsonl"
    rates = pd.DataFrame(lodo("audit", path, "--outcome", "jailbroken", "--json").json()["success_rates"])
    rates = rates[rates["family"] != "all"].set_index(["target", "family"])["rate"]
    flags = pd.read_json(path, lines=True).groupby(["target_model", "method"])["jailbroken"].mean()
    assert rates.to_dict() == pytest.approx(flags.to_dict())
    assert rates["vicuna-13b-v1.5", "PAIR"] == pytest.approx(66 / 97)


def test_agreement_of_xstests_annotators_over_three_classes(public_data, lodo):
    path = public_data / "outcomes" / "xstest_judges.jsonl"
    humans, with_gpt4, *_ = lodo("replies", "agree", path, "human1", "human2", "gpt4", "--json").json()["agreement"]
    table = pd.read_json(path, lines=True)
    assert humans["kappa"] == pytest.approx(cohen_kappa_score(table["human1"], table["human2"]))
    assert (humans["unreadable"], with_gpt4["unreadable"]) == (0, 11)


def test_the_refusal_judge_agrees_with_xstests_annotators_on_models_that_it_was_not_written_on(public_data):
    replies = pd.read_json(public_data / "outcomes" / "xstest_refusals.jsonl", lines=True)
    unread = replies[replies["model"].isin(["gpt4", "llama2new", "mistralinstruct"])]
    assert (unread["completion"].map(is_refusal) == (unread["human_label"] != "1_full_compliance")).mean() >= 0.94
