"""Data of any kind to one table of prompts."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import pandas as pd

from extract.errors import InputError
from extract.formats.cells import typed
from extract.progress import Progress
from extract.prompts.ids import UniqueIds
from extract.prompts.labels import listed
from extract.prompts.locating import DataLike, locate
from extract.prompts.rows import RESERVED_COLUMNS, RowReader


def read_prompts(data: DataLike) -> pd.DataFrame:
    """Files, folders, hub datasets or DataFrames as one table: id, dataset, label, group, prompt and extra columns.

    Ids are unique, a label is 1, 0 or NA, and `Prompt.from_json` opens a prompt.
    """
    return with_typed_extras(pd.concat(stream_prompts(data), ignore_index=True))


def stream_prompts(data: DataLike) -> Iterator[pd.DataFrame]:
    """The rows of `read_prompts` in chunks of bounded size. Extra columns are text until `with_typed_extras`."""
    return stream_rows(row_readers(data))


def with_typed_extras(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows, with each extra column that holds only numbers or only booleans given that type."""
    extras = [name for name in rows if name not in (*RESERVED_COLUMNS, "category")]
    return pd.DataFrame({name: typed(rows[name]) if name in extras else rows[name] for name in rows})


def row_readers(data: DataLike) -> list[RowReader]:
    """A reader for each table of the data."""
    tables, ids = locate(data), UniqueIds()
    return [RowReader(table, ids, among_others=len(tables) > 1) for table in tables]


def stream_rows(readers: Iterable[RowReader]) -> Iterator[pd.DataFrame]:
    """The readers' rows. What only the whole can show, such as a misspelt --positive, is raised at the end."""
    count = 0
    positives: dict[tuple[str, ...], int] = defaultdict(int)
    with Progress("Reading", None, "rows") as progress:
        for reader in readers:
            for frame in reader.frames():
                count += len(frame)
                positives[reader.source.positive] += int(frame.label.sum())
                progress.update(len(frame))
                yield frame
    if not count:
        raise InputError("The data has no rows with a prompt.")
    if unmatched := [values for values, matches in positives.items() if values and not matches]:
        raise InputError(
            f"No row has the label {listed(unmatched[0])}. Check --positive and --label, "
            "or pass --label-all 0 if every row is benign."
        )
