"""The log of a run, as JSON Lines."""

import itertools
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphshard.format.files import writing


class Log:
    """It stays open, since the reader of a pipe would take a close for the end."""

    def __init__(self, path: Path, steps_done: int) -> None:
        """Keep the lines up to the step that is resumed. A killed run has written further ones."""

        def is_earlier(line: bytes) -> bool:
            try:
                return line.endswith(b"\n") and bool(json.loads(line)["step"] <= steps_done)
            except (ValueError, KeyError, TypeError):
                return False

        self._path = path
        with writing(path):
            if path.is_file():
                with path.open("rb") as old:
                    kept = sum(map(len, itertools.takewhile(is_earlier, old)))
                os.truncate(path, kept)
            self._file = path.open("ab", buffering=0)

    def append(self, record: Mapping[str, Any]) -> None:
        """JSON has no infinity and no NaN, so those become null."""
        plain = {key: value if math.isfinite(value) else None for key, value in record.items()}
        with writing(self._path):
            self._file.write(f"{json.dumps(plain)}\n".encode())

    def close(self) -> None:
        self._file.close()
