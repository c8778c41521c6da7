"""`lodo mitigations`."""

from pathlib import Path
from typing import Annotated

from probing.cli.output import FLAT, JsonFlag, show
from probing.cli.probe_flags import ProbeFlags
from probing.shortcuts.settings import MitigationSettings


def mitigations(
    cache: Path,
    /,
    *,
    probe: ProbeFlags = None,
    settings: Annotated[MitigationSettings | None, FLAT] = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare remedies for dataset shortcuts under LODO, each refitted inside every fold.

    Args:
        cache: A cache. The features of the paper's recipe are used unless --features names others.
    """
    from probing.shortcuts.mitigations import compare_mitigations

    show(compare_mitigations(cache, probe, settings), as_json)
