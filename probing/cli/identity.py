"""`lodo identity`."""

from pathlib import Path

from probing.cli.output import JsonFlag, show
from probing.cli.probe_flags import ProbeFlags


def identity(cache: Path, /, *, probe: ProbeFlags = None, as_json: JsonFlag = False) -> None:
    """Measure how well features identify the dataset, and how much of the probe lies along those directions.

    Args:
        cache: A cache. The features of the paper's recipe are used unless --features names others.
    """
    from probing.shortcuts.identity import dataset_identity

    show(dataset_identity(cache, probe), as_json)
