"""One feature's rows as flat arrays, whether they are dense, ragged or sparse.

Dense rows are `values` (prompts, width). Ragged rows add `lengths` (prompts,), the entries that each prompt takes in
`values`. Sparse rows are ragged, with the column of each entry in `indices`.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from scipy import sparse

from extract.cache.hdf5 import widen

Arrays = dict[str, np.ndarray]
Features: TypeAlias = np.ndarray | sparse.csr_matrix | list[np.ndarray]

PER_PROMPT = ("lengths", "errors")
"""The arrays that have one entry a prompt even when the rows are ragged."""


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Where each run begins when runs of these lengths are laid end to end, and then where the last one stops."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` for each pair, joined."""
    edges = starts_of(lengths)
    return np.repeat(starts - edges[:-1], lengths) + np.arange(edges[-1])


def join(pieces: Sequence[Arrays]) -> Arrays:
    """The rows of several pieces, one after another."""
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def to_features(arrays: Arrays, width: int) -> Features:
    """A float32 matrix for dense rows, CSR for sparse rows, and a list of (tokens, width) matrices for ragged rows."""
    values = widen(arrays["values"])
    if "lengths" not in arrays:
        return values
    edges = starts_of(arrays["lengths"])
    if "indices" in arrays:
        return sparse.csr_matrix((values, arrays["indices"], edges), shape=(len(edges) - 1, width))
    return np.split(values, edges[1:])[:-1]


def from_matrix(matrix: np.ndarray | sparse.spmatrix) -> Arrays:
    """The inverse of `to_features`, for dense and sparse rows."""
    if isinstance(matrix, np.ndarray):
        return {"values": matrix.astype(np.float32, copy=False)}
    matrix = sparse.csr_matrix(matrix, dtype=np.float32)
    lengths = np.diff(matrix.indptr).astype(np.int32)
    return {"values": matrix.data, "indices": matrix.indices.astype(np.int32, copy=False), "lengths": lengths}
