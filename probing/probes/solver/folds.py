"""All the fits of a split: in chunks, together in float32, and alone in float64 where that falls short."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from extract.progress import Progress
from probing.probes.features import Features, require_finite
from probing.probes.placement import as_tensor, device_for, full_precision, has_room
from probing.probes.solver.dense import DenseDesign
from probing.probes.solver.lbfgs import Target, minimise
from probing.probes.solver.sparse import SparseDesign
from probing.probes.weights import balanced

CHUNK_VALUES = {"cpu": 2**22, "cuda": 2**24}
CHUNK_FITS = (8, 128)
SHARED_STEPS = 200
SPARSE_BYTES_PER_VALUE = 48


@dataclass(frozen=True)
class Line:
    """One fitted logistic regression, for the features as they were given."""

    coef: np.ndarray
    intercept: float
    scale: np.ndarray
    steps: int
    converged: bool


def solve_folds(X: Features, positive: np.ndarray, weights: np.ndarray, target: Target, device_name: str) -> list[Line]:
    """One line per column of the labels and weights, both (n, k)."""
    count = weights.shape[1]
    with full_precision(), Progress("Fitting", count, "fits") as progress:
        solver = _Solver(X, device_for(X, count, device_name))
        size = int(np.clip(CHUNK_VALUES[solver.device.type] // max(X.shape), *CHUNK_FITS))
        lines: list[Line] = []

        def report(done: float) -> None:
            progress.update(max(0, len(lines) + done - progress.n))

        for chunk in np.array_split(np.arange(count), -(-count // size)) if count else ():
            columns = slice(chunk[0], chunk[-1] + 1)
            lines += solver.solve(positive[:, columns], weights[:, columns], target, report)
    return lines


class _Solver:
    """The features, placed on a device once for every chunk."""

    def __init__(self, X: Features, device: torch.device) -> None:
        if sparse.issparse(X):
            device = device if has_room(device, X.nnz * SPARSE_BYTES_PER_VALUE) else torch.device("cpu")
        else:
            X = as_tensor(X)
            X = X.to(device) if has_room(device, X.nbytes) else X
        require_finite(X)
        self.X, self.device = X, torch.empty(0, device=device).device
        self.sparse_designs: dict[torch.dtype, SparseDesign] = {}

    def solve(
        self, positive: np.ndarray, weights: np.ndarray, target: Target, report: Callable[[float], None]
    ) -> list[Line]:
        labels, shares = (as_tensor(part).to(self.device).T.contiguous() for part in (positive, weights))
        brief = replace(target, max_steps=min(target.max_steps, SHARED_STEPS))
        lines = self._attempt(labels, shares, brief, torch.float32, report)
        for fit, line in enumerate(lines):
            if not line.converged:
                (lines[fit],) = self._attempt(labels[[fit]], shares[[fit]], target, torch.float64, lambda _: report(0))
        return lines

    def _attempt(
        self, positive: Tensor, weights: Tensor, target: Target, dtype: torch.dtype, report: Callable[[float], None]
    ) -> list[Line]:
        design = self._design(weights, dtype)
        signs = positive.to(dtype) * 2 - 1
        solution = minimise(design, signs, balanced(weights.to(dtype), positive), target, report)
        coefficients, intercepts, scales = (part.cpu().numpy() for part in design.raw_lines(solution.parameters))
        converged = solution.converged & design.precise if isinstance(design, DenseDesign) else solution.converged
        scales = np.broadcast_to(scales, coefficients.shape)
        return list(map(Line, coefficients, intercepts, scales, solution.steps.tolist(), converged.tolist()))

    def _design(self, weights: Tensor, dtype: torch.dtype) -> DenseDesign | SparseDesign:
        if not sparse.issparse(self.X):
            return DenseDesign(self.X, weights, dtype)
        if dtype not in self.sparse_designs:
            self.sparse_designs[dtype] = SparseDesign(self.X, dtype, self.device)
        return self.sparse_designs[dtype]
