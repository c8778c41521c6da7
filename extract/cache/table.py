"""The table of input rows, `rows.h5`, and DataFrames in HDF5 generally."""

import json
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

from extract.cache.hdf5 import ArrayWriter, create_file, damage_named, open_file, read_array, read_blocks
from extract.prompts.loading import with_typed_extras
from extract.prompts.prompt import content_key

KEY = np.dtype("S32")
TEXT_COLUMNS = ("id", "dataset", "group", "prompt")
COLUMNS = ("id", "dataset", "label", "group", "prompt", "key")
STORED_COLUMNS = (*COLUMNS, "extra")
UNLABELLED = -1
CHUNK_ROWS = 4096


def write_frame(writer: ArrayWriter, frame: pd.DataFrame, group: str = "") -> None:
    """Append a frame of numbers and strings, one array per column."""
    for name, column in frame.items():
        numeric = pd.api.types.is_numeric_dtype(column)
        writer.append(f"{group}/{name}", column.to_numpy() if numeric else column.to_numpy(object))


def read_frame(group: h5py.Group) -> pd.DataFrame:
    """The frame that `write_frame` stored in the group."""
    return pd.DataFrame({name: read_array(dataset) for name, dataset in group.items()})


def stored_form(rows: pd.DataFrame) -> dict[str, np.ndarray]:
    """The rows as the table's fixed columns. Users' own columns become one JSON object a row."""
    extra = rows.drop(columns=list(COLUMNS), errors="ignore").astype(object)
    records = extra.where(extra.notna(), None).to_dict("records") if extra.shape[1] else [{}] * len(rows)
    return {
        **{name: rows[name].to_numpy(object) for name in TEXT_COLUMNS},
        "label": rows["label"].astype("Int8").to_numpy(np.int8, na_value=UNLABELLED),
        "key": np.array([content_key(prompt) for prompt in rows["prompt"]], KEY),
        "extra": np.array([json.dumps(record, default=_plain) for record in records], object),
    }


def write_table(path: Path, chunks: Iterable[dict[str, np.ndarray]]) -> None:
    """Replace the table with chunks of rows in their stored form."""
    with create_file(path) as writer:
        for chunk in chunks:
            for name, values in chunk.items():
                writer.append(name, values)


class Table:
    """The table as it stood when it was opened, even if another job replaces it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        opened = ExitStack()
        weakref.finalize(self, opened.close)
        self._file = opened.enter_context(open_file(path))
        with damage_named(path):
            self.keys = read_array(self._file["key"])

    def __len__(self) -> int:
        return len(self.keys)

    def chunks(self, columns: Sequence[str] = STORED_COLUMNS) -> Iterator[dict[str, np.ndarray]]:
        """The stored columns, a few thousand rows at a time."""
        edges = [*range(0, len(self), CHUNK_ROWS), len(self)]
        with damage_named(self.path):
            for blocks in zip(*(read_blocks(self._file[name], edges) for name in columns), strict=True):
                yield dict(zip(columns, blocks, strict=True))

    def selected(self, mask: np.ndarray, columns: Sequence[str] = STORED_COLUMNS) -> Iterator[dict[str, np.ndarray]]:
        """`chunks` of only the rows in the mask."""
        for start, chunk in zip(range(0, len(self), CHUNK_ROWS), self.chunks(columns), strict=True):
            yield {name: values[mask[start : start + CHUNK_ROWS]] for name, values in chunk.items()}

    def frame(self) -> pd.DataFrame:
        """Every row, with the users' own columns restored."""
        with damage_named(self.path):
            stored = {name: read_array(self._file[name]) for name in (*TEXT_COLUMNS, "label", "extra")}
        labels = pd.arrays.IntegerArray(stored["label"], stored["label"] == UNLABELLED)
        ours = pd.DataFrame({**stored, "label": labels, "key": self.keys.astype(str)}, columns=COLUMNS)
        extra = pd.DataFrame(json.loads(f"[{','.join(stored['extra'])}]"), index=ours.index)
        return pd.concat([ours, with_typed_extras(extra) if extra.shape[1] else extra], axis=1)


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
