"""`lodo shortcuts`."""

from pathlib import Path
from typing import Annotated

from probing.cli.output import FLAT, JsonFlag, show
from probing.cli.probe_flags import ProbeFlags
from probing.shortcuts.settings import ShortcutSettings


def shortcuts(
    cache: Path,
    /,
    *,
    probe: ProbeFlags = None,
    settings: Annotated[ShortcutSettings | None, FLAT] = None,
    as_json: JsonFlag = False,
) -> None:
    """Find the features that depend on one dataset: retention, its noise floor and the taxonomy.

    Args:
        cache: A cache. Its SAE features are used unless --features names others.
    """
    from probing.shortcuts.analysis import find_shortcuts

    show(find_shortcuts(cache, probe, settings), as_json)
