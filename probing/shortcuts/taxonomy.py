"""The four quadrants of retention against firing ratio, and how their counts move with the cuts."""

from itertools import product

import numpy as np
import pandas as pd

from probing.shortcuts.settings import ShortcutSettings

QUADRANTS = ("pure shortcut", "context-dependent", "stable but correlated", "generalisable")
TOP_GRID = (20, 50, 100, 200)
RETENTION_GRID = (0.3, 0.5, 0.7)
RATIO_GRID = (1.0, 1.5, 2.0, 3.0)


def quadrants(retention: np.ndarray, firing_ratio: np.ndarray, retention_cut: float, ratio_cut: float) -> np.ndarray:
    """Each feature's quadrant, or None where the firing ratio is undefined."""
    names = np.array(QUADRANTS, dtype=object)[2 * (retention >= retention_cut) + (firing_ratio >= ratio_cut)]
    names[np.isnan(firing_ratio)] = None
    return names


def sensitivity(retention: np.ndarray, firing_ratio: np.ndarray, settings: ShortcutSettings) -> pd.DataFrame:
    """Counts over the paper's grid and the chosen settings. Features come largest coefficient first."""
    tops = sorted({min(top, len(retention)) for top in (*TOP_GRID, settings.top)})
    retention_cuts = sorted({*RETENTION_GRID, settings.retention_cut})
    ratio_cuts = [np.nan] if np.isnan(firing_ratio).all() else sorted({*RATIO_GRID, settings.ratio_cut})
    records = []
    for top, retention_cut, ratio_cut in product(tops, retention_cuts, ratio_cuts):
        shortcuts = int((retention[:top] < retention_cut).sum())
        record = {"top": top, "retention_cut": retention_cut, "shortcuts": shortcuts, "share": shortcuts / top}
        if not np.isnan(ratio_cut):
            names = quadrants(retention[:top], firing_ratio[:top], retention_cut, ratio_cut)
            record |= {"ratio_cut": ratio_cut} | {name: int((names == name).sum()) for name in QUADRANTS}
        records.append(record)
    return pd.DataFrame(records)
