"""The rows of a JSON Lines or Parquet file, one at a time."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from graphshard.errors import InputError

Record = dict[str, Any]
MAX_CHARACTERS = 1 << 24  # of a line, or of a text
MAX_DEPTH = 64
_PARQUET = ".parquet", ".pq"
_SUFFIXES = *_PARQUET, ".jsonl", ".ndjson", ".json"
_PARQUET_ROWS, _PARQUET_BUFFER = 64, 1 << 20  # to read at a time
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"


def text_file(source: object) -> Path | None:
    """The path, if `source` is that of such a file."""
    if not isinstance(source, str | os.PathLike) or Path(source).suffix.lower() not in _SUFFIXES:
        return None
    with _reading(path := Path(source)):
        path.stat()
    return path


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


class RecordFile:
    def __init__(self, path: Path, is_wanted: Callable[[str], object]) -> None:
        """Only the fields that are wanted are kept, by their names in lower case."""
        self.path, self._is_wanted = path, is_wanted
        self._is_parquet = path.suffix.lower() in _PARQUET
        #: What the numbers of its records count, from 1.
        self.unit = "row" if self._is_parquet else "line"
        #: The fields of the latest record that are not wanted.
        self.others: list[str] = []

    def __iter__(self) -> Iterator[tuple[int, Record]]:
        with _reading(self.path):
            yield from self._parquet() if self._is_parquet else self._json_lines()

    def error(self, number: int, cause: object) -> InputError:
        return InputError(f"{self.path}, {self.unit} {number}: {cause}")

    def _json_lines(self) -> Iterator[tuple[int, Record]]:
        with self.path.open(encoding="utf-8", errors="surrogateescape") as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_CHARACTERS + 2), ""), 1):
                if len(line.removesuffix("\n")) > MAX_CHARACTERS:
                    raise self.error(number, f"it has over {MAX_CHARACTERS:,} characters")
                # Files that were joined have a byte order mark each.
                if (line := line.replace("\ufeff", " ", line.startswith("\ufeff"))).strip():
                    try:
                        yield number, self._record(_parse(line).items())
                    except ValueError as error:
                        raise self.error(number, error) from None

    def _parquet(self) -> Iterator[tuple[int, Record]]:
        try:
            import pyarrow.parquet
        except ImportError:
            raise InputError(f"{self.path} needs pyarrow: run `pip install pyarrow`") from None
        number = 0
        with self.path.open("rb") as file:
            try:
                table = pyarrow.parquet.ParquetFile(
                    file, buffer_size=_PARQUET_BUFFER, pre_buffer=False
                )
                names = table.schema_arrow.names
                wanted = [name for name in names if self._is_wanted(_key(name))]
                unread = [(name, None) for name in names if name not in wanted]
                for batch in table.iter_batches(_PARQUET_ROWS, columns=wanted, use_threads=False):
                    for at in range(batch.num_rows):
                        number += 1
                        cells = zip(batch.schema.names, batch.columns, strict=True)
                        read = [(name, column[at].as_py()) for name, column in cells]
                        yield number, self._record([*read, *unread])
            except pyarrow.ArrowException as error:
                raise InputError(f"cannot read {self.path} as Parquet: {error}") from None
            except ValueError as error:
                raise self.error(number, error) from None

    def _record(self, fields: Iterable[tuple[str, Any]]) -> Record:
        """A field that is null is not there, since a table gives every row every column."""
        kept, self.others = [], []
        for name, value in fields:
            if not self._is_wanted(key := _key(name)):
                self.others.append(name)
            elif value is not None:
                kept.append((key, value))
        return _once(kept)


def _key(name: str) -> str:
    return name.strip().lower()


def _parse(line: str) -> Record:
    try:
        line.encode()
        found = json.loads(line.rstrip(), object_pairs_hook=_once, strict=False)
    except UnicodeEncodeError:
        raise ValueError("it is not UTF-8: save the file as that") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not JSON at column {error.pos + 1} ({error.msg.removesuffix(' at')}): "
            "write one whole object on each line"
        ) from None
    if not isinstance(found, dict):
        raise ValueError('it is no object: write one such as {"text": "..."} on each line')
    level: list[Any] = [found]
    for _ in range(MAX_DEPTH):
        inner = (x for each in level for x in (each.values() if isinstance(each, dict) else each))
        if not (level := [each for each in inner if isinstance(each, dict | list)]):
            return found
    raise ValueError(_TOO_DEEP)


def _once(fields: list[tuple[str, Any]]) -> Record:
    record: Record = {}
    for name, value in fields:
        if name in record:
            raise ValueError(f"it has the field {name!r} twice")
        record[name] = value
    return record
