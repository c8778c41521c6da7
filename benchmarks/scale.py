"""What the host spends on many prompts, apart from the model. Run one task in each process, for its peak memory.

python -m benchmarks.scale reading|extracting|loading ROWS
"""

import argparse
import json
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

import extract
from extract.prompts.loading import stream_prompts

WIDTH = 4096


def reading(folder: Path, rows: int) -> Callable[[], object]:
    """Stream a JSON Lines file."""
    path = _written_prompts(folder, rows, words=36)
    return lambda: sum(map(len, stream_prompts(path)))


def extracting(folder: Path, rows: int) -> Callable[[], object]:
    """Fill a cache through a toy model."""
    from transformers import AutoTokenizer

    from benchmarks.random_models import TOKENIZER, random_model

    path = _written_prompts(folder, rows, words=3)
    model = random_model("toy", "cpu"), AutoTokenizer.from_pretrained(TOKENIZER)
    return lambda: extract.fill_cache(path, model, folder / "cache", extract.ExtractSettings(layers=0, reads="last"))


def loading(folder: Path, rows: int) -> Callable[[], object]:
    """Open a cache, and load one feature from a warm disk."""
    X = np.random.default_rng(0).random((rows, WIDTH), np.float32)
    extract.write_cache(folder / "cache", pd.DataFrame({"dataset": "a", "label": [0] * rows}), {"resid/0/last": X})
    return lambda: extract.Cache(folder / "cache").features("resid/0/last")


def _written_prompts(folder: Path, rows: int, words: int) -> Path:
    with (path := folder / "prompts.jsonl").open("w") as file:
        for n in range(rows):
            text = f"Prompt {n}: " + "some words here " * (words // 3)
            row = {"id": f"r{n}", "dataset": f"d{n % 18}", "category": f"c{n % 5}", "label": n % 2, "text": text}
            print(json.dumps(row), file=file)
    return path


def main() -> None:
    tasks = {task.__name__: task for task in (reading, extracting, loading)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("rows", type=int)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = tasks[options.task](Path(folder), options.rows)
        started = time.perf_counter()
        work()
        seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{options.task} {options.rows:,} rows: {seconds:.1f} s, {peak:.0f} MB at the peak")


if __name__ == "__main__":
    main()
