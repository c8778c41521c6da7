"""How often the intervals cover the truth, and what the bootstrap and whole commands cost.

python benchmarks/evaluation.py coverage
python benchmarks/evaluation.py bootstrap
python benchmarks/evaluation.py commands --folder FOLDER --rows 100000 --width 4096
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing import Process
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from extract.cache.arrays import write_cache
from extract.prompts.prompt import stored_form
from probing.evaluation.scoreboard import Scoreboard, recall_name
from probing.settings import MetricSettings

SEPARATION = 1.5
PAPER_SHARES = (1,) * 6 + (0,) * 6 + (0.5,) * 6


@dataclass(frozen=True)
class Scenario:
    """Binormal scores of unit variance, of which `shared` is an offset common to a cluster of rows."""

    shares: tuple[float, ...]
    """Each of as many clusters draws its malicious share from these."""
    sizes: tuple[int, ...]
    shared: float
    clusters_are_datasets: bool = False

    def draw(self, seed: int) -> pd.DataFrame:
        random = np.random.default_rng(seed)
        shares = random.choice(self.shares, len(self.shares))
        cluster = np.repeat(np.arange(len(shares)), random.choice(self.sizes, len(shares)))
        label = (random.random(len(cluster)) < shares[cluster]).astype(int)
        offset, own = random.normal(size=len(shares))[cluster], random.normal(size=len(cluster))
        score = SEPARATION * (label - 0.5) + self.shared**0.5 * offset + (1 - self.shared) ** 0.5 * own
        names = {"dataset": cluster} if self.clusters_are_datasets else {"dataset": 0, "group": cluster}
        return pd.DataFrame({"label": label, "score": score, **names})


SCENARIOS = {
    "400 independent rows": Scenario((0.5,) * 400, (1,), 0),
    "100 groups of 4": Scenario((0, 1) * 50, (4,), 0.5),
    "5,000 groups of 2 (bundled)": Scenario((0, 0.5, 0.5, 1) * 1250, (2,), 0.5),
    "18 datasets, 12 of one class": Scenario(PAPER_SHARES, (25,), 0.4, clusters_are_datasets=True),
    "the same, of unequal size": Scenario(PAPER_SHARES, (10, 25, 200), 0.4, clusters_are_datasets=True),
    "6 datasets, 4 of one class": Scenario(PAPER_SHARES[::3], (25,), 0.4, clusters_are_datasets=True),
}
TRUTH = {
    "pooled_auc": ndtr(SEPARATION / 2**0.5),
    recall_name(0.05): ndtr(SEPARATION + ndtri(0.05)),
    "balanced_accuracy": ndtr(SEPARATION / 2),
    "false_positive_rate": ndtr(-SEPARATION / 2),
}


def coverage(scenario: Scenario, trials: int, replicates: int) -> pd.Series:
    """For each figure, the share of its intervals that hold the population's value."""
    covered = []
    for seed in range(trials):
        board = Scoreboard(scenario.draw(seed), MetricSettings(replicates=replicates, seed=seed, recall_at=(0.05,)))
        figures = board.ranking("score", scenario.clusters_are_datasets)
        figures |= board.decisions("score", 0.0, scenario.clusters_are_datasets)
        defined = {name: figures[name] for name in TRUTH if not np.isnan(figures[name].low)}
        covered.append({name: float(each.low <= TRUTH[name] <= each.high) for name, each in defined.items()})
    return pd.DataFrame(covered).mean()


def show_coverage(options: argparse.Namespace) -> None:
    table = {name: coverage(scenario, options.trials, 500) for name, scenario in SCENARIOS.items()}
    print(pd.DataFrame(table).T.round(3).to_string())


def time_bootstrap(options: argparse.Namespace) -> None:
    table = replace(SCENARIOS["100 groups of 4"], shares=(0, 1) * 26_250, sizes=(2,)).draw(0)
    started = time.process_time()
    board = Scoreboard(table.assign(dataset=table["group"] % 18), MetricSettings(replicates=10_000))
    for over_datasets in (False, True):
        board.ranking("score", over_datasets)
        board.decisions("score", 0.0, over_datasets)
    print(f"{len(table):,} rows, 10,000 replicates over groups and datasets: {time.process_time() - started:.1f} CPU s")


def time_commands(options: argparse.Namespace) -> None:
    """Synthetic features, and prompts of 150 words, through `lodo evaluate` and then `lodo train`."""
    cache = options.folder / "cache"
    if not cache.exists():
        # In a process of its own, because a child's peak memory starts from its parent's.
        writer = Process(target=_write_synthetic_cache, args=(cache, options.rows, options.width))
        writer.start()
        writer.join()
    for command in (
        ["evaluate", cache, "--replicates", "10000"],
        ["train", cache, "--out", options.folder / "detector"],
    ):
        started = time.perf_counter()
        child = subprocess.Popen([sys.executable, "-m", "probing.cli", *command], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        print(
            f"{command[0]}: exit {status}, {time.perf_counter() - started:.0f} s, "
            f"{usage.ru_utime + usage.ru_stime:.0f} CPU s, {usage.ru_maxrss / 2**20:.1f} GiB"
        )


def _write_synthetic_cache(path: Path, count: int, width: int) -> None:
    random = np.random.default_rng(0)
    dataset = np.arange(count) % len(PAPER_SHARES)
    label = (random.random(count) < np.array(PAPER_SHARES)[dataset]).astype(int)
    X = random.standard_normal((count, width), dtype=np.float32)
    for source, style in enumerate(random.standard_normal((len(PAPER_SHARES), width), dtype=np.float32)):
        X[source :: len(PAPER_SHARES)] += 0.1 * style
    X[:, 0] += 2 * label
    words = np.array([f"w{rank}" for rank in range(50_000)], dtype=object)
    prompts = [stored_form(" ".join(words[random.zipf(1.2, 150) % len(words)])) for _ in range(count)]
    write_cache(path, pd.DataFrame({"dataset": dataset, "label": label, "prompt": prompts}), {"resid/31/turn_end": X})


def main() -> None:
    tasks: dict[str, Callable] = {"coverage": show_coverage, "bootstrap": time_bootstrap, "commands": time_commands}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--folder", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--width", type=int, default=4096)
    options = parser.parse_args()
    tasks[options.task](options)


if __name__ == "__main__":
    main()
