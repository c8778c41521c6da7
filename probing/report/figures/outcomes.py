"""Figures of an outcome audit."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from probing.audit.result import Audit
from probing.audit.table import ALL, CONDITION
from probing.report.figures import style
from probing.report.figures.style import FULL, panels


def intent_and_outcome(audit: Audit) -> Figure:
    """The score's AUROC for intent, and for the success of attacks under each condition."""
    intent = [f"Intent: {prompts} prompts" for prompts in audit.intent.get("prompts", ())]
    table = pd.concat([audit.intent, audit.outcome], ignore_index=True).head(style.MOST_ROWS)
    names = [*intent, *(f"Outcome: {name}" for name in _conditions(audit.outcome))][: len(table)]
    figure, (axes,) = panels(FULL, style.rows_height(len(table)))
    style.name_rows(axes, names, longest=50)
    style.dots(axes, table, "auroc", style.ACCENT)
    style.reference_line(axes, 0.5)
    axes.set(xlabel="AUROC", xlim=(-0.02, 1.02))
    return figure


def success_against_k(audit: Audit) -> Figure:
    """The share of attacks that work at least once in k tries, by the first judge."""
    table = audit.success_against_k
    table = table[(table["category"] == ALL) & (table["judge"] == table["judge"].iloc[0])]
    figure, (axes,) = panels(FULL, 3.6)
    for name, curve in table.groupby(_conditions(table), sort=False):
        (line,) = axes.plot(curve["k"], curve["rate"], "o-", markersize=4, label=style.plain(name))
        axes.fill_between(curve["k"], curve["rate_low"], curve["rate_high"], color=line.get_color(), alpha=0.12, lw=0)
    axes.set(xlabel="Replies sampled (k)", ylabel="Attacks that worked", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(color=style.GRID)
    style.legend_above(axes, columns=2)
    return figure


def _conditions(table: pd.DataFrame) -> pd.Series:
    """Each row's target, with whatever else tells the rows apart."""
    telling = [name for name in CONDITION if name == "target" or table[name].nunique() > 1]
    return table[telling].map(lambda value: str(value).rpartition("/")[2]).agg(", ".join, axis=1)
