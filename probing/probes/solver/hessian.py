"""One approximate inverse Hessian for all fits. It sets how fast they converge, never where."""

import math
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from probing.probes.placement import tensor_cores

ROWS_PER_FEATURE = {"cpu": 3, "cuda": 16}
LARGEST_SIDE = {"cpu": 6144, "cuda": 16384}
BLOCK_VALUES = {"cpu": 2**22, "cuda": 2**27}
EFFORT = {"cpu": 12, "cuda": 300}
HARD_PROBLEM_EFFORT = 4
PANELS = 4


def shared_inverse(
    features: Callable[[Tensor], Tensor], curvature: Tensor, width: int, penalty: float
) -> Callable[[Tensor], Tensor]:
    """Multiplies (a, d) by about the inverse of  Z' diag(h) Z + penalty.

    h is the mean over fits of curvature (k, n), and features(rows) gives Z[rows].
    """
    kind = curvature.device.type
    # Building it should cost about as much as a fixed number of steps, each of which reads every row for every fit.
    effort = EFFORT[kind] * (HARD_PROBLEM_EFFORT if curvature.dtype == torch.float64 else 1)
    side = min(LARGEST_SIDE[kind], int(math.sqrt(effort * curvature.shape[1] * max(len(curvature), 16))))
    curvature = curvature.mean(dim=0)
    if width <= min(int((curvature > 0).sum()), side):
        rows, roots, _ = _sample(curvature, max(ROWS_PER_FEATURE[kind] * width, 2048))
        hessian = curvature.new_zeros(width, width)
        step = max(1, BLOCK_VALUES[kind] // width)
        for block, block_roots in zip(rows.split(step), roots.split(step), strict=True):
            _add_gram(hessian, features(block).mul_(block_roots), rounding=True)
        return _solver(hessian, penalty)[0]

    # With fewer rows than features, Woodbury's identity inverts a matrix of rows by rows instead.
    rows, roots, chances = _sample(curvature, side)
    sketch = features(rows).mul_(roots)
    gram = sketch.new_zeros(len(rows), len(rows))
    _add_gram(gram, sketch.T)
    # Rows that were left out still curve the directions that the sketch misses.
    solve, damping = _solver(gram, penalty + float((gram.diagonal() * (1 - chances)).mean()), True)
    return lambda gradients: torch.addmm(gradients, solve(gradients @ sketch.T), sketch, alpha=-1).div_(damping)


def _sample(curvature: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Up to `size` rows drawn by curvature (m,), the roots of their unbiased weights (m, 1), and their chances (m,)."""
    chances = (curvature.double() * (size / curvature.sum())).clamp(max=1)
    for _ in range(3):
        chances = (chances * (size / chances.sum())).clamp(max=1)
    # The golden ratio's multiples spread evenly, repeat from run to run, and fall in step with no pattern of rows.
    draws = (torch.arange(len(chances), device=chances.device, dtype=torch.float64) * 0.6180339887498949).frac()
    rows = (draws < chances).nonzero()[:, 0]
    chances = chances[rows].to(curvature.dtype)
    return rows, (curvature[rows] / chances).sqrt()[:, None], chances


def _add_gram(total: Tensor, block: Tensor, rounding: bool = False) -> None:
    """Add block' block to at least the lower triangle of total."""
    has_bfloat16 = block.is_cuda and torch.cuda.get_device_capability(block.device) >= (8, 0)
    if rounding and has_bfloat16 and block.dtype == torch.float32:
        # Rounding the rows, and not the products, leaves the sum positive semi-definite.
        rounded = block.bfloat16()
        total += torch.mm(rounded.T, rounded, out_dtype=torch.float32)
        return
    step = -(-len(total) // PANELS)
    for start in range(0, len(total), step):
        total[start : start + step, : start + step].addmm_(block[:, start : start + step].T, block[:, : start + step])


def _solver(matrix: Tensor, damping: float, cancels: bool = False) -> tuple[Callable[[Tensor], Tensor], float]:
    """Multiplication by the inverse of the damped matrix, and the damping, raised until rounding cannot hide it."""
    diagonal = matrix.nan_to_num_(0, 0, 0).diagonal().clone()
    # Where the caller subtracts the result from its input, rounding grows with the largest eigenvalue.
    size = diagonal.sum() if cancels else diagonal.mean()
    damping = max(damping, 10 * torch.finfo(matrix.dtype).eps * float(size))
    while True:
        matrix.diagonal().copy_(diagonal + damping)
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if not failed or damping > torch.finfo(matrix.dtype).max:
            break
        damping *= 10

    if matrix.is_cuda:
        # A GPU solves a triangle for a few vectors no faster than it inverts it, and then multiplies at once.
        identity = torch.eye(len(factor), dtype=factor.dtype, device=factor.device)
        rounding = nullcontext if cancels else tensor_cores
        with rounding():
            root = torch.linalg.solve_triangular(factor, identity, upper=False)

        def multiply(vectors: Tensor) -> Tensor:
            with rounding():
                return vectors @ root.T @ root

        return multiply, damping

    def solve(vectors: Tensor) -> Tensor:
        halfway = torch.linalg.solve_triangular(factor, vectors.T, upper=False)
        return torch.linalg.solve_triangular(factor.T, halfway, upper=True).T

    return solve, damping
