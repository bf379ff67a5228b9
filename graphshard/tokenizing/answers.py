"""Where the assistant speaks in a rendered chat."""

import itertools
import re
import uuid
from collections.abc import Sequence
from functools import partial
from typing import Any

from graphshard.errors import InputError
from graphshard.tokenizing.template import Message
from graphshard.tokenizing.tokenizer import ModelTokenizer

ASSISTANT = "assistant"
Span = tuple[int, int]  # of characters
_MARK = uuid.uuid4().hex  # no text holds it, and no filter of a template changes it


class Answers:
    def __init__(self, tokenizer: ModelTokenizer) -> None:
        self._tokenizer = tokenizer
        added = (token.content for token in tokenizer.tokenizer.get_added_tokens_decoder().values())
        controls = sorted(filter(str.strip, added), key=len, reverse=True)
        self._control = re.compile(rf"\s*(?:{'|'.join(map(re.escape, controls)) or '(?!)'})")

    def find(self, messages: Sequence[Message], tools: Any = None) -> tuple[str, list[Span]]:
        """The chat's text, and each turn of the assistant in it, with the token that ends it.

        A template's own `{% generation %}` blocks decide, as in transformers. Without those, the
        chat is rendered again with a mark for each answer, and the turns are what differs.
        """
        render = partial(self._tokenizer.render, tools=tools, add_generation_prompt=False)
        parts = render(messages, generation_mark=_MARK).split(_MARK)
        text, ends = "".join(parts), list(itertools.accumulate(map(len, parts)))
        turns = [at for at, message in enumerate(messages) if message["role"] == ASSISTANT]
        if len(parts) > 1 or not turns:
            return text, list(zip(ends[::2], ends[1::2], strict=False))

        blank = {"role": ASSISTANT, "content": _MARK}
        marked = [blank if message["role"] == ASSISTANT else message for message in messages]
        *before, last = render(marked).split(_MARK)
        closing = render(marked[: turns[0] + 1]).rpartition(_MARK)[2]
        opening = ""
        if asked := marked[: turns[0]]:
            plain, prompted = render(asked), render(asked, add_generation_prompt=True)
            opening = prompted.removeprefix(_common_start(plain, prompted))
        frames = [*(_through(opening, frame) for frame in before), last]
        words = [str(messages[at].get("content")).strip() for at in turns]
        return text, [
            (start, end + self._ending(frame, closing))
            for (start, end), frame in zip(_between(text, frames, words), frames[1:], strict=True)
        ]

    def _ending(self, frame: str, closing: str) -> int:
        """How much of the `frame` after an answer ends the turn. `closing` follows a last one."""
        if control := self._control.match(frame):
            return control.end()
        shared = _common_start(frame, closing)
        return len(shared.rstrip() or shared)


def _common_start(one: str, other: str) -> str:
    same = itertools.takewhile(bool, map(str.__eq__, one, other))
    return one[: sum(same)]


def _through(opening: str, frame: str) -> str:
    """What follows the prompt for an answer, be it a space or a thought, is the model's to say."""
    head, found, _ = frame.rpartition(opening) if opening else ("", "", "")
    return head + found or frame.rstrip(" ")


def _between(text: str, frames: Sequence[str], words: Sequence[str]) -> list[Span]:
    """What lies between the `frames` in `text`. An answer's `words` may quote the next frame."""
    spans, start = list[Span](), len(frames[0])
    if len(frames) == len(words) + 1 and text.startswith(frames[0]) and text.endswith(frames[-1]):
        for frame, said in zip(frames[1:-1], words, strict=False):
            end = text.find(frame, start)
            if 0 <= (at := text.find(said, start, end + len(said))) < end:
                end = text.find(frame, at + len(said))
            if end < 0:
                break
            spans.append((start, end))
            start = end + len(frame)
        else:
            return [*spans, (start, len(text) - len(frames[-1]))]
    raise InputError(
        "the chat template does not show where the assistant's turns are: put "
        "{% generation %} and {% endgeneration %} around them in it"
    )
