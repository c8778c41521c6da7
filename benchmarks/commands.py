"""CPU time and peak memory of each command that needs no model, and of its Python twin.

python -m benchmarks.commands --cache CACHE
python -m benchmarks.commands --rows 10000 100000 [--width 32] [--commands evaluate train] [--ways lodo]

Each runs in a new process, on a copy of the cache with no remembered fits. A given cache needs SAE features.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

# The arguments of `lodo`, and the same in Python. `score` and `explain` use the detector that `train` left.
COMMANDS = {
    "data": ("data prompts.parquet", "describe_data('prompts.parquet')"),
    "check": ("check prompts.parquet", "check_data('prompts.parquet')"),
    "show": ("cache show cache", "describe_cache('cache')"),
    "verify": ("cache verify cache", "verify_cache('cache')"),
    "export": ("cache export cache --out output", "export_cache('cache', 'output')"),
    "evaluate": ("evaluate cache", "evaluate_cache('cache')"),
    "shortcuts": ("shortcuts cache", "find_shortcuts('cache')"),
    "train": ("train cache --out detector --overwrite", "Detector.train('cache').save('detector', overwrite=True)"),
    "score": ("score detector cache --out scored.csv", "Detector.load('detector').score_data(extract.Cache('cache'))"),
    "explain": (
        "explain detector --cache cache --id {id}",
        "explain_cached(probing.Detector.load('detector'), 'cache', {id!r})",
    ),
    "sweep": (
        "sweep cache --features {0} --features {1}",
        "sweep('cache', probing.ProbeSettings(features=({0!r}, {1!r})))",
    ),
    "compare": ("compare cache:{0} cache:{1}", "compare(['cache:{0}', 'cache:{1}'])"),
    "shift": ("shift scores.csv --threshold 0", "shift('scores.csv', probing.ShiftSettings(threshold=0))"),
    "identity": ("identity cache", "dataset_identity('cache')"),
    "mitigations": ("mitigations cache", "compare_mitigations('cache')"),
    "audit": (
        "audit attacks.csv --score score --outcome worked",
        "audit_outcomes('attacks.csv', score='score', outcome='worked')",
    ),
}
IN_EXTRACT = ("verify", "export")


def prepare(folder: Path, source: Path | int, width: int) -> tuple[str, list[str]]:
    """Fill the folder with the commands' inputs. Gives a row's id and two dense features."""
    from benchmarks.synthetic import write_synthetic_cache, write_tables
    from extract.cache.reader import Cache

    if isinstance(source, int):
        write_synthetic_cache(folder / "cache", source, width)
    else:
        shutil.copytree(source, folder / "cache")
    write_tables(folder / "cache", folder)
    cache = Cache(folder / "cache")
    dense = [name for name in cache.feature_names if name.startswith("resid/") and not cache.is_ragged(name)]
    return cache.rows["id"].iloc[0], dense[-2:]


def measure(arguments: list[str], folder: Path) -> str:
    """Run Python with these arguments, and say what it cost."""
    for leftover in ("cache/fits", "output"):
        shutil.rmtree(folder / leftover, ignore_errors=True)
    child = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    return "failed" if status else f"{usage.ru_utime + usage.ru_stime:6.1f} CPU s {usage.ru_maxrss / 2**20:5.2f} GiB"


def time_commands(folder: Path, source: Path | int, options: argparse.Namespace) -> None:
    # A child's peak memory starts from its parent's, so this process stays small.
    with ProcessPoolExecutor(1) as pool:
        row, features = pool.submit(prepare, folder, source, options.width).result()
    for name in options.commands:
        words, call = COMMANDS[name]
        package = "extract" if name in IN_EXTRACT else "probing"
        ways = {
            "lodo": ["-m", "probing.cli", *(word.format(*features, id=row) for word in words.split())],
            "python": ["-c", f"import extract, probing; print({package}.{call.format(*features, id=row)})"],
        }
        costs = (f"{way} {measure(ways[way], folder)}" for way in options.ways)
        print(f"{source} {name:12}", *costs, sep="   ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, nargs="+", default=[])
    parser.add_argument("--rows", type=int, nargs="+", default=[])
    parser.add_argument("--width", type=int, default=32, help="of each synthetic dense feature")
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--ways", nargs="+", choices=("lodo", "python"), default=["lodo", "python"])
    options = parser.parse_args()
    for source in options.cache + options.rows:
        with tempfile.TemporaryDirectory() as folder:
            time_commands(Path(folder), source, options)


if __name__ == "__main__":
    main()
