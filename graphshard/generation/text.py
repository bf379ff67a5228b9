"""The text of one request as its tokens come, up to a stop text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from graphshard.errors import InputError

if TYPE_CHECKING:
    from graphshard.generation.detokenizer import Detokenizer


def stop_texts(stop: str | Iterable[str] | None) -> list[str]:
    texts = [stop] if isinstance(stop, str) else list(stop or ())
    if not all(isinstance(text, str) and text for text in texts):
        raise InputError("--stop takes texts, none of them empty")
    return texts


class TextStream:
    """Holds back what may be the start of a stop text. The stop text itself is left out."""

    def __init__(self, detokenizer: Detokenizer, stop: Sequence[str] = ()) -> None:
        self._detokenizer, self._stop = detokenizer, stop
        self._held = ""
        self.stopped = False

    def step(self, token: int) -> str:
        """The text that `token` settles. Give no more tokens once it has `stopped`."""
        text = self._until_stop(self._detokenizer.step(token))
        if self.stopped:
            return text
        earliest = max(0, len(text) - max(map(len, self._stop), default=0))
        places = range(earliest, len(text))
        starts = (at for at in places if any(stop.startswith(text[at:]) for stop in self._stop))
        safe = next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """The text that is still held back."""
        return "" if self.stopped else self._until_stop(self._detokenizer.finish())

    def _until_stop(self, piece: str) -> str:
        text, self._held = self._held + piece, ""
        places = [at for stop in self._stop if (at := text.find(stop)) >= 0]
        self.stopped = bool(places)
        return text[: min(places, default=len(text))]
