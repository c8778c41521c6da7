"""Several features side by side, loaded one at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from extract.cache.reader import Cache
from extract.errors import InputError

Matrix = Any
"""(n, d) features: an ndarray or a scipy CSR matrix."""


@dataclass(frozen=True)
class FeatureBlocks:
    """Stands for the (n, sum of widths) concatenation of named features, which may be too large for memory."""

    widths: Mapping[str, int]
    positions: np.ndarray
    """(n,) which rows of the source these are."""
    load: Callable[[str, np.ndarray], Matrix]
    """Reads a feature's rows at some positions."""

    @classmethod
    def of(cls, matrices: Mapping[str, Matrix]) -> "FeatureBlocks":
        """Blocks that are already in memory."""
        widths = {name: matrix.shape[1] for name, matrix in matrices.items()}
        positions = np.arange(next(iter(matrices.values())).shape[0])
        return cls(widths, positions, lambda name, chosen: matrices[name][chosen])

    @classmethod
    def cached(cls, cache: Cache, names: Sequence[str], positions: np.ndarray) -> "FeatureBlocks":
        """Features of a cache's rows at some positions."""
        for name in names:
            if isinstance(cache.features(name, positions[:1]), list):
                raise InputError(
                    f"{name} has a row for every token. A probe needs one per prompt, such as mean or last."
                )
        return cls({name: cache.info(name)["width"] for name in names}, positions, cache.features)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.positions), sum(self.widths.values())

    def __getitem__(self, rows: Any) -> "FeatureBlocks":
        """The same features for some of the rows. Nothing is loaded."""
        return replace(self, positions=self.positions[rows])

    def items(self) -> Iterator[tuple[str, Matrix]]:
        """Each feature's name and (n, width) matrix, loaded as it is reached and not kept."""
        for name in self.widths:
            yield name, self.load(name, self.positions)

    def matrix(self) -> Matrix:
        """The concatenation itself, which is sparse if any feature is."""
        if len(self.widths) == 1:
            return next(self.items())[1]
        if any(sparse.issparse(block) for _, block in self[:1].items()):
            return sparse.hstack([sparse.csr_matrix(block) for _, block in self.items()], format="csr")
        joined, start = np.empty(self.shape, dtype=np.float32), 0
        for name, width in self.widths.items():
            joined[:, start : start + width] = self.load(name, self.positions)
            start += width
        return joined

    def input_for(self, probe: object) -> "Matrix | FeatureBlocks":
        """The blocks themselves for a probe that declares `takes_blocks`, and one matrix for any other."""
        return self if getattr(probe, "takes_blocks", False) else self.matrix()
