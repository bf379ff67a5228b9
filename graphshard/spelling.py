"""Which of a model's names a typed NAME means."""

import difflib
import fnmatch
import heapq
import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from graphshard.errors import InputError

MAX_NAME_LENGTH = 1024
_SUGGESTIONS = 5


class Match(NamedTuple):
    names: list[str]
    exact: bool


class Spellings:
    def __init__(self, names: Iterable[str]) -> None:
        self._spellings: defaultdict[str, list[str]] = defaultdict(list)
        for name in filter(None, dict.fromkeys(names)):
            self._spellings[_plain(name).lower()].append(name)

    def match(self, typed: str) -> Match:
        """An exact name first, else a glob. Letter case counts where it tells names apart."""
        plain = _plain(typed)
        alike = self._spellings.get(plain.lower(), [])
        same = [typed] if typed in alike else [name for name in alike if _plain(name) == plain]
        if same or len(alike) == 1:
            return Match(same or alike, exact=True)
        if len(typed) > MAX_NAME_LENGTH:
            raise InputError(f"the name {typed[:40]!r}… is over {MAX_NAME_LENGTH:,} characters")
        glob = re.compile(fnmatch.translate(plain.lower()))
        found = [name for key, some in self._spellings.items() if glob.match(key) for name in some]
        strict = [name for name in found if fnmatch.fnmatchcase(_plain(name), plain)]
        if found and not alike:
            return Match(strict or found, exact=False)
        near = [
            name
            for key in _nearest(plain.lower(), self._spellings)
            for name in self._spellings[key]
        ]
        hint = (
            f"near names are {', '.join(map(repr, near))}"
            if near
            else "`graphshard inspect` lists the names"
        )
        raise InputError(f"{typed!r} matches no value, parameter or module of the model: {hint}")


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()


def _nearest(typed: str, names: Iterable[str]) -> list[str]:
    """Shared pairs of letters pick a few candidates, since difflib is slow on a large model."""
    stem = typed.replace("*", "")
    pairs = set(itertools.pairwise(f" {stem} "))

    def likeness(name: str) -> tuple[int, int]:
        return len(pairs.intersection(itertools.pairwise(f" {name} "))), -len(name)

    candidates = heapq.nlargest(10 * _SUGGESTIONS, names, key=likeness)
    return difflib.get_close_matches(stem, candidates, _SUGGESTIONS, cutoff=0.25)
