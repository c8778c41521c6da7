"""The audit of a score against the attacks that worked."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from extract.cache.reader import Cache
from extract.errors import InputError
from extract.progress import tracked
from probing import defaults
from probing.audit.columns import names, numbers, require_column
from probing.audit.figures import ranking
from probing.audit.figures.agreement import agreement_by_condition
from probing.audit.figures.blocking import blocking
from probing.audit.figures.flips import flips
from probing.audit.figures.pooling import pool_cells
from probing.audit.figures.readout import outcome_readout
from probing.audit.figures.success import success_against_k, success_rates
from probing.audit.result import Audit
from probing.audit.settings import AuditSettings
from probing.audit.table import OutcomeTable, TableLike, open_table
from probing.blocks import FeatureBlocks
from probing.probes.registry import make_probe
from probing.study import taught_rows


def audit_outcomes(table: TableLike, settings: AuditSettings | None = None, **options: Any) -> Audit:
    """Audit a table of attacks. Keyword options are fields of `AuditSettings`: `score="mine", outcome="worked"`."""
    chosen = replace(settings or AuditSettings(), **options)
    own_columns = [*filter(None, [chosen.score]), *(() if chosen.cache else chosen.features)]
    outcomes = OutcomeTable(table, chosen, own_columns)
    if chosen.score is not None:
        outcomes.add_scores(_scores(outcomes, chosen.score, chosen))
    prompts, replies = outcomes.prompts, outcomes.attacks(outcomes.replies)
    attacks = outcomes.attacks(prompts)

    steps = {
        "success_rates": lambda: success_rates(attacks),
        "mcnemar": lambda: flips(prompts),
        "agreement": lambda: agreement_by_condition(replies, chosen.replicates, chosen.seed),
    }
    if len(replies) > len(attacks):
        steps["success_against_k"] = lambda: success_against_k(replies)
    if chosen.cache or chosen.features:
        steps["readout"] = lambda: _readout(outcomes, attacks, chosen)
    figures = {}
    if chosen.score is not None:
        figures["cells"], figures["pooled"] = pool_cells(attacks, chosen)
        steps |= {
            "intent": lambda: ranking.intent_aurocs(prompts, "wrapped" in outcomes.roles, chosen),
            "outcome": lambda: ranking.outcome_aurocs(attacks, chosen),
            "induced": lambda: ranking.induced_aurocs(prompts, chosen),
            "within_family": lambda: ranking.within_family(attacks, chosen),
            "without_family": lambda: ranking.without_each_family(attacks, chosen),
            "blocking": lambda: blocking(prompts, attacks, chosen),
        }
    figures |= {name: step() for name, step in tracked(steps.items(), "Auditing", len(steps), "tables")}
    return Audit(score=chosen.score, columns=outcomes.roles, notes=_notes(outcomes, attacks, replies), **figures)


def _scores(outcomes: OutcomeTable, column: str, settings: AuditSettings) -> pd.Series:
    if settings.scores is None:
        scores = numbers(require_column(outcomes.source, column, outcomes.where), outcomes.where)
    else:
        frame, where = open_table(settings.scores, [column], settings.encoding)
        given = numbers(require_column(frame, column, where), where)
        positions = _matching(outcomes, names(require_column(frame, "id", where)), where)
        scores = pd.Series(np.where(positions < 0, np.nan, given.to_numpy()[positions]))
    if scores.isna().all():
        raise InputError(f"{settings.scores or outcomes.where}: the column {column!r} holds no scores.")
    return scores


def _matching(outcomes: OutcomeTable, ids: pd.Series, where: str) -> np.ndarray:
    """For each row of the source table, the position of its id among `ids`, or -1."""
    if (repeated := ids.duplicated()).any():
        raise InputError(f"{where}, row {repeated.argmax() + 1}: the id {ids[repeated].iloc[0]!r} is repeated.")
    ours = names(require_column(outcomes.source, outcomes.roles.get("id", "id"), outcomes.where))
    positions = pd.Index(ids).get_indexer(ours)
    if (positions < 0).all():
        raise InputError(f"{where} shares no id with {outcomes.where}, whose first is {str(ours.iloc[0])[:60]!r}.")
    return positions


def _readout(outcomes: OutcomeTable, attacks: pd.DataFrame, settings: AuditSettings) -> pd.DataFrame:
    if settings.cache is None:
        given = (require_column(outcomes.source, name, outcomes.where) for name in settings.features)
        X = np.column_stack([numbers(column, outcomes.where) for column in given])
        rows = attacks.assign(position=attacks["row"], key=attacks["prompt"])
        usable = rows[~np.isnan(X).any(axis=1)[rows["position"]]]
        probe, features = make_probe("logistic", C=1.0), list(settings.features)
    else:
        cache = Cache(settings.cache)
        features = list(settings.features) or defaults.paper_recipe(cache)[0]
        positions = _matching(outcomes, names(cache.rows["id"]), str(cache.path))[attacks["row"]]
        held = (positions >= 0) & ~taught_rows(cache, features)[positions]
        needed, position = np.unique(positions[held], return_inverse=True)
        usable = attacks[held].assign(position=position, key=cache.rows["key"].to_numpy()[positions[held]])
        X = FeatureBlocks({name: cache.info(name)["width"] for name in features}, needed, cache.features).matrix()
        probe = defaults.probe_for(features)
    outcomes.notes.append(f"The readout is trained on {', '.join(features)}.")
    if lacking := attacks["prompt"].nunique() - usable["prompt"].nunique():
        outcomes.notes.append(f"Left out of the readout: {lacking:,} attacks that lack those features, or taught them.")
    return outcome_readout(probe, X, usable, settings)


def _notes(outcomes: OutcomeTable, attacks: pd.DataFrame, replies: pd.DataFrame) -> list[str]:
    notes = list(outcomes.notes)
    if "label" not in outcomes.roles:
        notes.append("There is no label column, so every row counts as an attack.")
    if len(attacks) < outcomes.prompts["label"].sum():
        notes.append("Attacks are the wrapped harmful prompts. Plain ones count towards intent and McNemar's test.")
    if len(replies) > len(attacks):
        notes.append(
            "An attack worked if any of its replies did. With no success and an unreadable verdict, it is unreadable."
        )
    return notes
