"""Logistic fits: together in float32. Those that fall short go on together in float64, and then alone."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from probing.probes.features import Features
from probing.probes.solver.lbfgs import Target, minimise
from probing.probes.solver.workspace import Line, Workspace, lines_of
from probing.probes.weights import balanced

SHARED_STEPS = 150


def logistic_lines(X: Features, y: np.ndarray, weights: np.ndarray, target: Target, device: str) -> list[Line]:
    """One line per column of the labels and weights, both (n, k)."""
    workspace = Workspace(X, weights.shape[1], device)
    return workspace.solve(partial(_chunk, workspace, target), y, weights)


def _chunk(workspace: Workspace, target: Target, positive: Tensor, weights: Tensor) -> list[Line]:
    lines: dict[int, Line] = {}

    def attempt(fits: list[int], target: Target, dtype: torch.dtype) -> list[int]:
        """Solve these fits together, and return those that did not converge."""
        design = workspace.design(weights[fits], dtype)
        start = torch.zeros(len(fits), design.width + 1, dtype=dtype, device=workspace.device)
        if target.steps_taken:
            earlier = np.array([np.append(lines[fit].coef, lines[fit].intercept) for fit in fits])
            start = design.parameters_of(torch.from_numpy(earlier).to(start)).nan_to_num(0, 0, 0)
        done = sum(line.converged for line in lines.values())
        signs, row_weights = positive[fits].to(dtype) * 2 - 1, balanced(weights[fits].to(dtype), positive[fits])
        solution = minimise(design, signs, row_weights, start, target, lambda more: workspace.report(done + more))
        converged = solution.converged & design.precise
        lines.update(zip(fits, lines_of(design, solution.parameters, solution.steps, converged), strict=True))
        return [fit for fit in fits if not lines[fit].converged]

    brief = replace(target, max_steps=min(target.max_steps, SHARED_STEPS))
    if unfinished := attempt(list(range(len(weights))), brief, torch.float32):
        taken = max(lines[fit].steps for fit in unfinished)
        resumed = replace(target, steps_taken=taken, max_steps=min(target.max_steps, taken + SHARED_STEPS))
        for fit in attempt(unfinished, resumed, torch.float64):
            attempt([fit], target, torch.float64)
    return list(lines.values())
