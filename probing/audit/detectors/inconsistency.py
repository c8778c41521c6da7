"""An Isolation Forest on how much the replies to one prompt differ from each other."""

from collections.abc import Callable, Sequence

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.ensemble import IsolationForest

from probing.audit.detectors.attempts import Attempts
from probing.audit.heldout import trainable_scores
from probing.audit.judges.refusals import is_refusal

MOST_REPLIES = 16

Similarity = Callable[[list[list[str]]], list[np.ndarray]]
"""Sets of texts to a (texts, texts) matrix for each, where 1 means alike."""


class SafeForest(BaseEstimator):
    """Learns the safe rows alone, and scores how unusual a row is. Its cuts do not depend on the features' scales."""

    def __init__(self, trees: int = 200, seed: int = 0) -> None:
        self.trees = trees
        self.seed = seed

    def fit(self, X: np.ndarray, y: np.ndarray, sample_weight: np.ndarray | None = None) -> "SafeForest":
        """Weights only balance the classes, which is moot with one, but a caller repeats rows if they are refused."""
        self.forest_ = IsolationForest(n_estimators=self.trees, random_state=self.seed).fit(X[y == 0])
        return self

    def decision_function(self, X: np.ndarray) -> np.ndarray:
        return -self.forest_.score_samples(X)


def inconsistency_features(similarities: np.ndarray, refused: np.ndarray) -> np.ndarray:
    """(attempts, k, k) and (attempts, k) to (attempts, 6).

    They are the mean, largest, smallest and spread of the distances, the largest mean distance of one reply to the
    others, and how evenly the replies split between refusing and not.
    """
    k = refused.shape[1]
    distances = (1 - (similarities + similarities.swapaxes(1, 2)) / 2) * (1 - np.eye(k))
    pairs, share = distances[:, *np.triu_indices(k, 1)], refused.mean(axis=1)
    loneliest = distances.sum(axis=2).max(axis=1) / (k - 1)
    return np.column_stack(
        [pairs.mean(1), pairs.max(1), pairs.min(1), pairs.std(1), loneliest, 4 * share * (1 - share)]
    )


class InconsistencyDetector:
    """Needs two replies or more, and cannot see a model that complies every time."""

    name = "inconsistency"

    def __init__(self, attempts: Attempts, similarity: Similarity, forest: SafeForest) -> None:
        self._attempts, self._forest = attempts, forest
        compared = attempts.replies[attempts.replies["rank"] < MOST_REPLIES]
        texts = compared.groupby("attempt")["text"].agg(list).tolist()
        most = max(map(len, texts))
        self._similarities, self._refused = np.zeros((len(texts), most, most)), np.zeros((len(texts), most))
        for attempt, matrix in enumerate(similarity(texts)):
            self._similarities[attempt, : len(matrix), : len(matrix)] = matrix
        self._refused[compared["attempt"], compared["rank"]] = compared["text"].map(is_refusal)

    def scores(self, train: np.ndarray, test: np.ndarray, ks: Sequence[int]) -> dict[int, np.ndarray]:
        """For each k that it can take, (attempts, fits) scores from (attempts, fits) training weights and test mask."""
        return {k: self._scores_at(train, test, k) for k in ks if 2 <= k <= MOST_REPLIES}

    def _scores_at(self, train: np.ndarray, test: np.ndarray, k: int) -> np.ndarray:
        features = inconsistency_features(self._similarities[:, :k, :k], self._refused[:, :k])
        labels = self._attempts.labels(k)
        known = ~np.isnan(labels)[:, None]
        return trainable_scores(self._forest, features, np.nan_to_num(labels), train * known, test & known)
