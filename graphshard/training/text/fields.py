"""What a row says, whichever of the usual names its fields have."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphshard.errors import InputError
from graphshard.training.text.records import MAX_CHARACTERS, Record

_LABELS = "label", "labels"
_COMPLETION = "prompt", "completion"
_FORMS = [
    ("text",),
    ("texts",),
    ("sentence",),
    ("messages",),
    _COMPLETION,
    ("text", "text_pair"),
    ("anchor", "positive"),
    ("query", "positive"),
    ("sentence1", "sentence2"),
    ("text1", "text2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "answer"),
    ("query", "answer"),
    ("query", "passage"),
    ("query", "document"),
]
_NEGATIVE = re.compile(r"negatives?|negative_?\d+")
_SECONDS = {form[1] for form in _FORMS if form[1:]}
_KNOWN = {*_LABELS, "system", "tools", *(name for form in _FORMS for name in form)}
Chat = list[dict[str, Any]]


@dataclass(frozen=True)
class TextRow:
    """It has `texts` or `messages`."""

    texts: Sequence[str] = ()
    messages: Sequence[dict[str, Any]] = ()
    tools: Any = None
    prompt: int = 0  # how many of the texts or messages are a prompt, which is not learned


def is_field(name: str) -> bool:
    return name in _KNOWN or bool(_NEGATIVE.fullmatch(name))


def read_row(record: Record, others: Iterable[str]) -> TextRow:
    """`others` are the names of the row's other fields."""
    present = [form for form in _FORMS if all(name in record for name in form)]
    forms = [form for form in present if not any({*form} < {*other} for other in present)]
    if not forms:
        raise InputError(
            f"it has {', '.join(map(repr, [*record, *others])) or 'no fields'}, but needs 'text', "
            "'messages', or a pair such as 'prompt' and 'completion', or 'anchor' and 'positive'"
        )
    if len(forms) > 1:
        choices = ", and also ".join(" with ".join(map(repr, form)) for form in forms)
        raise InputError(f"it has {choices}: keep only what is to be trained on")
    (form,) = forms
    if form == ("messages",):
        return TextRow((), _with_system(record, _chat(record, *form)), record.get("tools"))
    if form == _COMPLETION and isinstance(record["prompt"], list):
        prompt, completion = (_chat(record, name) for name in form)
        prompt = _with_system(record, prompt)
        return TextRow((), prompt + completion, record.get("tools"), len(prompt))
    negatives = [name for name in sorted(record) if _NEGATIVE.fullmatch(name)]
    if stray := sorted(record.keys() & _SECONDS - {*form}) or (len(form) == 1 and negatives):
        raise InputError(f"it has {form[0]!r}, which {stray[0]!r} does not go with: keep one")
    if len(form) == 1:
        return TextRow(_texts(record, *form))
    pair = [_text(record[name], name) for name in form]
    rest = [text for name in negatives if record[name] != [] for text in _texts(record, name)]
    return TextRow(pair + rest, prompt=int(form == _COMPLETION))


def has_label(record: Record) -> bool:
    return any(name in record for name in _LABELS)


def read_label(record: Record, classes: Mapping[str, int]) -> float | list[float]:
    """`classes` numbers those that may be given by name."""
    name, *more = (name for name in _LABELS if name in record)
    if more:
        raise InputError("it has both 'label' and 'labels': keep one")
    given = record[name] if isinstance(record[name], list) else [record[name]]
    numbers = []
    for each in given:
        try:
            numbers.append(float(classes.get(each, each)))
        except (TypeError, ValueError, OverflowError):
            numbers.append(math.nan)
        if not math.isfinite(numbers[-1]):
            named = f", or one of {', '.join(list(classes)[:10])}" * bool(classes)
            raise InputError(f"{name!r} holds {_shown(each)}: give a number{named}")
    return numbers[0] if len(numbers) == 1 else numbers


def _texts(record: Record, name: str) -> list[str]:
    value = record[name]
    return [_text(each, name) for each in (value if value and isinstance(value, list) else [value])]


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name!r} holds {_shown(value)}, which is no text")
    if len(value) > MAX_CHARACTERS:
        raise InputError(f"{name!r} has over {MAX_CHARACTERS:,} characters")
    return value


def _chat(record: Record, name: str) -> Chat:
    chat = record[name]
    if not (chat and isinstance(chat, list) and all(isinstance(each, dict) for each in chat)):
        raise InputError(f'{name!r} must be a list such as [{{"role": "user", "content": "Hi"}}]')
    return [_message(each, f"message {at} of {name!r}") for at, each in enumerate(chat, 1)]


def _with_system(record: Record, chat: Chat) -> Chat:
    """Some files keep the system's message in a field of its own."""
    if not record.get("system") or chat[0]["role"] == "system":
        return chat
    return [{"role": "system", "content": _text(record["system"], "system")}, *chat]


def _message(given: Record, where: str) -> Record:
    message = {name.lower(): value for name, value in given.items() if value is not None}
    if not isinstance(role := message.get("role"), str):
        raise InputError(
            f"{where} has no 'role': it has {', '.join(map(repr, given)) or 'nothing'}"
        )
    if message.get("weight", 1) != 1:
        raise InputError(f"{where} has a 'weight': give what is not to be learned as a 'prompt'")
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(isinstance(p, dict) and p.get("text") for p in content):
        content = "".join(_text(part["text"], "text") for part in content)
    if not isinstance(content, str):
        raise InputError(f"{where} has no text as its 'content'")
    return message | {"role": role.strip().lower(), "content": _text(content, "content")}


def _shown(value: Any) -> str:
    return text if len(text := repr(value)) <= 40 else f"{text[:40]}..."
