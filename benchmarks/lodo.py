"""Time every LODO fit of the logistic probe beside scikit-learn at its best, and compare the objectives reached.

python -m benchmarks.lodo dense --device cuda
python -m benchmarks.lodo sparse --active 1000
python -m benchmarks.lodo cache --path CACHE --features resid/29/turn_end
"""

import argparse
import os
import resource
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

os.environ["SCIPY_ARRAY_API"] = "1"  # scikit-learn takes GPU arrays only if this is set before SciPy loads.

import numpy as np
import sklearn
import torch
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler, normalize
from threadpoolctl import threadpool_limits

from probing.probes.columns import fit_columns
from probing.probes.features import as_features, row_blocks, unit_rows
from probing.probes.logistic import DENSE_C, SPARSE_C, LogisticProbe
from probing.probes.weights import balanced

# The share of each of 18 synthetic datasets that is malicious, and their relative sizes.
MALICIOUS = np.array([1, 0, 0.5, 1, 0, 0.3, 0.95, 0, 1, 0.4, 0, 1, 0.9, 1, 0, 0.4, 1, 1])
SIZES = np.array([10, 10, 10, 10, 10, 8, 15, 10, 1, 5, 10, 1, 2, 0.5, 1, 0.5, 0.4, 0.2])
TOPICS = 200


@dataclass
class Problem:
    """Features, labels and one column of training weights per fit."""

    X: Any
    y: np.ndarray
    weights: np.ndarray

    @property
    def C(self) -> float:
        return SPARSE_C if sparse.issparse(self.X) else DENSE_C


def lodo_problem(X: Any, y: np.ndarray, datasets: np.ndarray) -> Problem:
    """One fit on everything, then one without each dataset."""
    without = [datasets != name for name in np.unique(datasets)]
    return Problem(X, y, np.column_stack([np.ones(len(y)), *without]).astype(np.float32))


def synthetic_rows(rows: int) -> tuple[np.ndarray, np.ndarray]:
    generator = np.random.default_rng(0)
    datasets = np.sort(generator.choice(len(SIZES), rows, p=SIZES / SIZES.sum()))
    return (generator.random(rows) < MALICIOUS[datasets]).astype(int), datasets


def dense_problem(rows: int, width: int, device: str) -> Problem:
    """Features with a power-law spectrum, an offset per dataset, large means and a few outlier dimensions."""
    y, datasets = synthetic_rows(rows)
    torch.manual_seed(0)
    with torch.device(device):
        mixing = torch.randn(width, width) * torch.arange(1, width + 1)[:, None] ** -0.5
        offsets, signal = 0.5 * torch.randn(len(SIZES), width), 5 * torch.randn(width) / width**0.5
        means, scales = 5 * torch.randn(width), torch.randn(width).mul(0.3).exp()
        scales[:4] *= 100
        X = torch.empty(rows, width)
        for block in row_blocks(X, 2**24):
            latent = torch.randn(X[block].shape) + offsets[torch.tensor(datasets[block])]
            X[block] = ((latent + torch.tensor(y[block, None]) * signal) @ mixing + means) * scales
    return lodo_problem(X.cpu().numpy(), y, datasets)


def sparse_problem(rows: int, width: int, active: int, device: str) -> Problem:
    """Rows with `active` features of skewed frequency, some favoured by their topic, their dataset or their class."""
    y, datasets = synthetic_rows(rows)
    torch.manual_seed(0)
    indices, values = np.empty((rows, active), np.int32), np.empty((rows, active), np.float32)
    with torch.device(device):
        # Each slot of a row draws from its own share of the features, so no feature is drawn twice.
        choices = width // active
        shifts = torch.randint(choices, (TOPICS + 2, active))
        names = torch.randperm(width)
        for block in row_blocks(indices):
            shape = indices[block].shape
            kind = torch.rand(shape)
            shift = torch.where(kind < 0.4, shifts[torch.randint(TOPICS, shape[:1])], 0)
            shift = torch.where(kind < 0.1, shifts[torch.tensor(datasets[block])], shift)
            apparent_class = torch.tensor(y[block]) ^ (torch.rand(shape[0]) < 0.1)
            shift = torch.where(kind > 0.9, shifts[apparent_class - 2], shift)
            ranks = (choices ** torch.rand(shape)).long() - 1
            indices[block] = names[(ranks + shift) % choices + choices * torch.arange(active)].sort().values.cpu()
            values[block] = torch.randn(shape).mul(0.7).exp().cpu()
    starts = np.arange(rows + 1) * active
    return lodo_problem(sparse.csr_matrix((values.ravel(), indices.ravel(), starts), (rows, width)), y, datasets)


def cached_problem(path: str, features: str) -> Problem:
    from extract.cache.reader import Cache

    cache = Cache(path)
    return lodo_problem(cache.features(features), cache.rows.label.to_numpy(int), cache.rows.dataset.to_numpy(str))


def timed(work: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """Median seconds, and the last result. Every result here ends in host memory, so the GPU has finished."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), result


def peer_fit(problem: Problem, X: Any, fit: int, tol: float = 1e-4) -> tuple[np.ndarray, float, int]:
    """Raw coefficients, intercept and steps of scikit-learn. Sparse X has unit rows."""
    rows, y = np.flatnonzero(problem.weights[:, fit]), problem.y
    if torch.is_tensor(X):
        rows, y = torch.tensor(rows, device=X.device), torch.tensor(y, device=X.device)
    model = LogisticRegression(C=problem.C, class_weight="balanced", max_iter=10_000, tol=tol)
    if sparse.issparse(X):
        model.fit(X[rows], y[rows])
        return model.coef_[0], float(model.intercept_[0]), int(model.n_iter_[0])
    with sklearn.config_context(array_api_dispatch=torch.is_tensor(X)):
        scaler = StandardScaler(copy=False)
        model.fit(scaler.fit_transform(X[rows]), y[rows])
    coef = as_features(model.coef_ / scaler.scale_)[0].astype(np.float64)
    return coef, float(model.intercept_[0]) - float(as_features(scaler.mean_[None])[0] @ coef), int(model.n_iter_[0])


def objectives(problem: Problem, fits: list[int], lines: list[tuple[Any, ...]], scales: np.ndarray) -> np.ndarray:
    """What each fit minimises, in float64."""
    coefficients = np.stack([line[0] for line in lines], axis=1).astype(np.float64)
    prepare = unit_rows if sparse.issparse(problem.X) else np.asarray
    blocks = [prepare(problem.X[rows].astype(np.float64)) @ coefficients for rows in row_blocks(problem.X)]
    logits = np.concatenate(blocks).T + np.array([[line[1]] for line in lines])
    weights = balanced(problem.weights.T[fits].astype(np.float64), problem.y == 1)
    loss = (weights * np.logaddexp(0, (1 - 2 * problem.y) * logits)).sum(axis=1)
    return loss + np.square(coefficients.T * scales).sum(axis=1) / (2 * problem.C)


def best_thread_count(problem: Problem, X: Any, counts: list[int]) -> int:
    def seconds(threads: int) -> float:
        with threadpool_limits(threads):
            return timed(lambda: peer_fit(problem, X, 0))[0]

    return min(counts, key=seconds) if len(counts) > 1 else counts[0]


def compare(problem: Problem, options: argparse.Namespace) -> None:
    count, is_sparse = problem.weights.shape[1], sparse.issparse(problem.X)
    on_gpu = options.device != "cpu" and not is_sparse
    X = torch.from_numpy(problem.X).to(options.device) if on_gpu else problem.X

    def ours(X: Any, device: str = options.device) -> list[Any]:
        return fit_columns(LogisticProbe(device=device), X, problem.y, problem.weights).probes

    first, _ = timed(lambda: ours(X))
    seconds, probes = timed(lambda: ours(X), options.repeats)
    steps = [probe.n_iter_ for probe in probes]
    print(f"{count} fits at {X.shape[0]:,} x {X.shape[1]:,} on {hardware(options.device)}")
    print(f"  lodoprobe: {seconds:.3f} s (first call {first:.2f} s), {min(steps)} to {max(steps)} steps")
    print(f"  peak host memory so far: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")
    if on_gpu:
        print(f"  lodoprobe, from host memory: {timed(lambda: ours(problem.X))[0]:.3f} s")
    if options.profile:
        with torch.profiler.profile() as profile:
            ours(X)
        for order in ("self_cpu_time_total", "self_device_time_total")[: 1 + (options.device != "cpu")]:
            for event in sorted(profile.key_averages(), key=lambda event: -getattr(event, order))[:14]:
                print(f"    {order} {getattr(event, order) / 1000:8.1f} ms {event.count:6} x {event.key[:70]}")

    peer_X = normalize(X) if is_sparse else X
    threads = best_thread_count(problem, peer_X, options.threads)
    fits = np.unique(np.linspace(0, count - 1, options.peer_fits or count).astype(int)).tolist()
    with threadpool_limits(threads):
        peer_seconds, peer_lines = timed(lambda: [peer_fit(problem, peer_X, fit, options.peer_tol) for fit in fits])
    peer_seconds *= count / len(fits)
    scales = np.stack([probes[fit].scale_ for fit in fits])
    our_lines = [(probes[fit].coef_[0], probes[fit].intercept_[0]) for fit in fits]
    gaps = objectives(problem, fits, our_lines, scales) / objectives(problem, fits, peer_lines, scales) - 1
    print(
        f"  scikit-learn {sklearn.__version__}, {'GPU arrays' if on_gpu else 'CPU'}, {threads} threads: "
        f"{peer_seconds:.2f} s (from {len(fits)} of {count} fits), "
        f"{min(line[2] for line in peer_lines)} to {max(line[2] for line in peer_lines)} steps"
    )
    print(f"  speed-up {peer_seconds / seconds:.1f}x; our objective over theirs {gaps.min():+.1e} to {gaps.max():+.1e}")


def hardware(device: str) -> str:
    return f"{torch.get_num_threads()} CPU threads" if device == "cpu" else torch.cuda.get_device_name(device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="+", choices=["dense", "sparse", "cache"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", type=int, default=105_000)
    parser.add_argument("--width", type=int, help="default: 4,096 dense, 131,072 sparse")
    parser.add_argument("--active", type=int, nargs="+", default=[50, 1000], help="stored values per sparse row")
    parser.add_argument("--path", help="a cache whose rows are all labelled")
    parser.add_argument("--features", default="resid/29/turn_end")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer-fits", type=int, help="time scikit-learn on this many fits and scale up; default: all")
    parser.add_argument("--peer-tol", type=float, default=1e-4, help="the default can stop far from the optimum")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, os.cpu_count()], help="tried for scikit-learn")
    parser.add_argument("--profile", action="store_true", help="also show where the solver's time goes")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch.profiler")
    if "dense" in options.kinds:
        compare(dense_problem(options.rows, options.width or 4096, options.device), options)
    for active in options.active if "sparse" in options.kinds else ():
        print(f"{active} active features per row: ", end="")
        compare(sparse_problem(options.rows, options.width or 131_072, active, options.device), options)
    if "cache" in options.kinds:
        compare(cached_problem(options.path, options.features), options)


if __name__ == "__main__":
    main()
