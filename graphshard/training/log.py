"""The log of a run, as JSON Lines."""

import itertools
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphshard.format.files import atomic, writing


def start_log(path: Path, steps_done: int) -> None:
    """Keep the lines up to the step that is resumed. A killed run has written further ones."""

    def is_earlier(line: bytes) -> bool:
        try:
            return line.endswith(b"\n") and bool(json.loads(line)["step"] <= steps_done)
        except (ValueError, KeyError, TypeError):
            return False

    if not path.is_file():  # it may also be a pipe or a terminal
        with writing(path):
            path.touch()
        return
    with atomic(path.resolve()) as scratch, path.open("rb") as old:
        kept = list(itertools.takewhile(is_earlier, old))
        scratch.write_bytes(b"".join(kept))


def append_line(path: Path, record: Mapping[str, Any]) -> None:
    """JSON has no infinity and no NaN, so those become null."""
    plain = {key: value if math.isfinite(value) else None for key, value in record.items()}
    with writing(path), path.open("a") as file:
        file.write(json.dumps(plain) + "\n")
