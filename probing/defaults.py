"""The features and the probe that are used when the user names none."""

from collections.abc import Sequence

from sklearn.base import BaseEstimator

from extract.cache.reader import Cache
from extract.errors import InputError
from probing.probes.registry import make_probe

PAPER_READS = ("turn_end", "last", "mean", "max")


def paper_recipe(cache: Cache) -> tuple[list[str], BaseEstimator]:
    """The LODO paper's probe: logistic with C = 0.1 at the end of the turn, in the deepest cached layer.

    A cache without that read gets the nearest that it has.
    """
    if not cache.feature_names:
        raise InputError(f"{cache.path} holds no features yet. Run `lodo extract` to fill it.")
    features = [max(cache.feature_names, key=_nearness_to_paper)]
    return features, probe_for(features)


def recommended(cache: Cache) -> tuple[list[str], BaseEstimator]:
    """The default detector's features and probe."""
    return paper_recipe(cache)


def probe_for(features: Sequence[str]) -> BaseEstimator:
    """The default probe for features that the user named."""
    if all(name.startswith("attn/") for name in features):
        return make_probe("xgboost", max_depth=5)
    return make_probe("logistic", C=1.0 if any(name.startswith("sae/") for name in features) else 0.1)


def _nearness_to_paper(name: str) -> tuple[bool, bool, int, int]:
    site, *middle, read = ["", name] if "/" not in name else name.split("/")
    layer = int(middle[0]) if middle and middle[0].isdigit() else -1
    rank = PAPER_READS.index(read) if read in PAPER_READS else len(PAPER_READS)
    return site == "resid", name == "attn/aap", -rank, layer
