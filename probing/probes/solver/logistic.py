"""Logistic fits: together in float32, and alone in float64 where that falls short."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from probing.probes.features import Features
from probing.probes.solver.dense import DenseDesign
from probing.probes.solver.lbfgs import Target, minimise
from probing.probes.solver.workspace import Line, Workspace, lines_of
from probing.probes.weights import balanced

SHARED_STEPS = 200


def logistic_lines(X: Features, y: np.ndarray, weights: np.ndarray, target: Target, device: str) -> list[Line]:
    """One line per column of the labels and weights, both (n, k)."""
    workspace = Workspace(X, weights.shape[1], device)
    return workspace.solve(partial(_chunk, workspace, target), y, weights)


def _chunk(workspace: Workspace, target: Target, positive: Tensor, weights: Tensor) -> list[Line]:
    def attempt(fits: slice, target: Target, dtype: torch.dtype, report: Callable[[float], None]) -> list[Line]:
        design = workspace.design(weights[fits], dtype)
        signs = positive[fits].to(dtype) * 2 - 1
        solution = minimise(design, signs, balanced(weights[fits].to(dtype), positive[fits]), target, report)
        converged = solution.converged & design.precise if isinstance(design, DenseDesign) else solution.converged
        return lines_of(design, solution.parameters, solution.steps, converged)

    brief = replace(target, max_steps=min(target.max_steps, SHARED_STEPS))
    lines = attempt(slice(None), brief, torch.float32, workspace.report)
    for fit, line in enumerate(lines):
        if not line.converged:
            lines[fit : fit + 1] = attempt(slice(fit, fit + 1), target, torch.float64, lambda _: workspace.report(0))
    return lines
