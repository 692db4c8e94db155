"""Rows of Parquet, in which data sets are published."""

import importlib
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from rlmenv.errors import ConfigError, InputError, describe
from rlmenv.tasks.files.table import Row

_BATCH_ROWS = 8  # One row may hold many megabytes.
_BUFFER_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class ParquetTable:
    path: str
    name: str

    def rows(self) -> Iterator[Row]:
        with self._open() as file:
            for position, values in enumerate(_records(file)):
                yield Row(f"{self.name}, row {position + 1}", position, values)

    def cell(self, position: int, column: str) -> Any:
        with self._open() as file:
            for group in range(file.num_row_groups):
                length = file.metadata.row_group(group).num_rows
                if position < length:
                    records = _records(file, row_groups=[group], columns=[column])
                    return next(itertools.islice(records, position, None), {}).get(column)
                position -= length
        return None

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            arrow, parquet = importlib.import_module("pyarrow"), importlib.import_module("pyarrow.parquet")
        except ImportError:
            raise ConfigError(
                f'{self.name} is a Parquet file. To read it, run `pip install ".[parquet]"` in the rlmenv folder.'
            ) from None
        try:
            with parquet.ParquetFile(self.path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
                yield file
        except (OSError, arrow.ArrowException) as error:
            raise InputError(f"{self.name} cannot be read ({describe(error)}). Copy or download it again.") from None


def _records(file: Any, **selection: Any) -> Iterator[dict[str, Any]]:
    for batch in file.iter_batches(batch_size=_BATCH_ROWS, use_threads=False, **selection):
        yield from batch.to_pylist()
