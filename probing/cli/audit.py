"""`lodo audit`."""

from pathlib import Path
from typing import Annotated

from probing.audit.settings import AuditSettings
from probing.cli.output import FLAT, JsonFlag, show


def audit(table: Path, /, *, settings: Annotated[AuditSettings | None, FLAT] = None, as_json: JsonFlag = False) -> None:
    """Check a score against the attacks that worked.

    Args:
        table: CSV, TSV, JSON Lines or Parquet, with a row for each attack or reply.
    """
    from probing.audit.analysis import audit_outcomes

    show(audit_outcomes(table, settings), as_json)
