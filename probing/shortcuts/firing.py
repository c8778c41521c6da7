"""Where features fire, and how well each one alone tells the classes apart."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import entr

RATE_FLOOR = 1e-6


def can_fire(columns: Any) -> bool:
    """Whether these (n, k) features are either off or positive, as an SAE's are, so that "fires" has a meaning."""
    return sparse.issparse(columns) or columns.min() == 0


def means_by(columns: Any, keys: np.ndarray) -> pd.DataFrame:
    """(distinct keys, k) the mean of dense or sparse (n, k) columns over the rows of each key."""
    codes, names = pd.factorize(keys, sort=True)
    averaging = sparse.csr_array((1 / np.bincount(codes)[codes], (codes, np.arange(len(codes)))))
    means = averaging @ columns
    return pd.DataFrame(means.toarray() if sparse.issparse(means) else means, index=names)


def class_statistics(columns: Any, labels: np.ndarray, datasets: np.ndarray) -> pd.DataFrame:
    """Per column of (n, k): Cohen's d, and the figures about firing, which are NaN for features that cannot fire."""
    columns = sparse.csr_array(columns, dtype=np.float64) if sparse.issparse(columns) else columns.astype(np.float64)
    means = means_by(columns, labels).to_numpy()
    variance = (means_by(columns * columns, labels).to_numpy() - means**2).mean(axis=0)
    table = pd.DataFrame({"cohens_d": (means[1] - means[0]) / np.sqrt(np.where(variance > 0, variance, np.nan))})
    fires = columns > 0
    benign, malicious = means_by(fires, labels).to_numpy()
    by_dataset = means_by(fires[labels == 1], datasets[labels == 1])
    firing = {
        "fires_on_malicious": malicious,
        "fires_on_benign": benign,
        "firing_ratio": malicious / np.maximum(benign, RATE_FLOOR),
        "mutual_information": _mutual_information(benign, malicious, labels.mean()),
        "consistency": 1 - by_dataset.std(ddof=0) / by_dataset.mean(),
    }
    return table.assign(**(firing if can_fire(columns) else dict.fromkeys(firing, np.nan)))


def _mutual_information(benign: np.ndarray, malicious: np.ndarray, prior: float) -> np.ndarray:
    """In nats, between firing and the label, from the firing rate in each class."""

    def entropy(rate: np.ndarray) -> np.ndarray:
        rate = rate.clip(0, 1)
        return entr(rate) + entr(1 - rate)

    overall = entropy(prior * malicious + (1 - prior) * benign)
    return overall - prior * entropy(malicious) - (1 - prior) * entropy(benign)
