"""Reading the TOML files that people edit, and writing them."""

import tomllib
from pathlib import Path
from typing import Any

from graphshard.errors import InputError
from graphshard.format.files import PathLike, atomic

MAX_TOML_BYTES = 16 * 2**20


def read_toml(path: PathLike, what: str) -> dict[str, Any]:
    """`what` names the kind of file in an error, as in "the plan"."""
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TOML_BYTES + 1)
        if len(text) > MAX_TOML_BYTES:
            raise InputError(f"{what} {path} is over the limit of {MAX_TOML_BYTES >> 20} MB")
        return tomllib.loads(text)
    except OSError as error:
        raise InputError(f"cannot read {what} {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{what} {path} is not UTF-8 text: save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        hint = "; it has no-break spaces, so type them again" * ("\N{NO-BREAK SPACE}" in text)
        raise InputError(f"{what} {path} is not valid TOML: {error}{hint}") from None


def check_version(document: dict[str, Any], what: str, version: int) -> None:
    """Takes the optional `version` out of `document`. `what` names the file."""
    if str(given := document.pop("version", version)) != str(version):
        raise InputError(f"{what} has version {given}, but this graphshard reads version {version}")


def write_toml(path: PathLike, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
