"""What the default detector costs.

python -m benchmarks.default_detector scoring --data DATA [--shape 8b] [--prompts 2000]
python -m benchmarks.default_detector fitting [--rows 100000] [--width 4096] [--features 8]
"""

import argparse
import resource
import time

import numpy as np
import torch
from transformers import AutoTokenizer

from benchmarks.random_models import SHAPES, random_model
from extract.defaults import detector_features, detector_layers
from extract.extractor import Extractor
from extract.loading import Model
from extract.prompts.loading import read_prompts
from extract.prompts.prompt import Prompt
from extract.reads.read import read_named
from probing.blocks import FeatureBlocks
from probing.probes.columns import fit_columns
from probing.probes.ensemble import EnsembleProbe
from probing.probes.logistic import LogisticProbe

DATASETS = 18
FITS = 44
"""As many as `lodo evaluate` makes for 18 datasets."""


def time_scoring(options: argparse.Namespace) -> None:
    """From text to logits on random weights: the default against one token at its deepest layer, in turns."""
    on_gpu = torch.cuda.is_available()
    clock = time.perf_counter if on_gpu else time.process_time
    stock = random_model(options.shape, "cuda" if on_gpu else "cpu")
    model = Model.of((stock, AutoTokenizer.from_pretrained(options.tokenizer)))
    stored = read_prompts(options.data)["prompt"]
    prompts = [Prompt.from_json(each) for each in stored.sample(min(options.prompts, len(stored)), random_state=0)]
    single = [f"resid/{detector_layers(model.shape.blocks)[-1]}/turn_end"]
    detectors = []
    for names, probe in ((detector_features(model.shape.blocks), EnsembleProbe()), (single, LogisticProbe())):
        extractor = Extractor(model, [read_named(name, model) for name in names])
        probe.fit(FeatureBlocks.of(extractor(prompts).features).input_for(probe), np.arange(len(prompts)) % 2)
        detectors.append((extractor, probe))
    seconds = np.zeros((options.repeats, 2))
    for repeat, which in np.ndindex(seconds.shape):
        (extractor, probe), started = detectors[which], clock()
        probe.decision_function(FeatureBlocks.of(extractor(prompts).features).input_for(probe))
        seconds[repeat, which] = clock() - started
    default, baseline = np.median(seconds, axis=0)
    print(f"default {default:.2f} s, {single[0]} {baseline:.2f} s: {default / baseline - 1:+.1%}")


def time_fitting(options: argparse.Namespace) -> None:
    """Fits and scores on synthetic features, which are made as they are loaded."""
    datasets = np.arange(options.rows) % DATASETS
    labels = np.where(datasets < 12, datasets % 2, np.arange(options.rows) // DATASETS % 2)

    def load(name: str, _: np.ndarray) -> np.ndarray:
        random = np.random.default_rng(int(name))
        X = random.standard_normal((options.rows, options.width), dtype=np.float32)
        for dataset, style in enumerate(random.standard_normal((DATASETS, options.width), dtype=np.float32)):
            X[dataset::DATASETS] += 0.3 * style
        X[:, :8] += labels[:, None]
        return X

    widths = {str(number): options.width for number in range(options.features)}
    blocks, started = FeatureBlocks(widths, np.arange(options.rows), load), time.process_time()
    weights = datasets[:, None] != np.arange(FITS) % DATASETS
    fit_columns(EnsembleProbe(), blocks, labels, weights, datasets).scores(blocks)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{FITS} fits: {time.process_time() - started:.0f} CPU s, {peak:.1f} GiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tasks = parser.add_subparsers(required=True)
    scoring, fitting = tasks.add_parser("scoring"), tasks.add_parser("fitting")
    scoring.set_defaults(run=time_scoring)
    scoring.add_argument("--data", required=True)
    scoring.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    scoring.add_argument("--shape", default="8b", choices=SHAPES)
    scoring.add_argument("--prompts", type=int, default=2000)
    scoring.add_argument("--repeats", type=int, default=3)
    fitting.set_defaults(run=time_fitting)
    fitting.add_argument("--rows", type=int, default=100_000)
    fitting.add_argument("--width", type=int, default=4096)
    fitting.add_argument("--features", type=int, default=8)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
