"""From a row's texts to its tokens, and to the labels that the loss wants of it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from graphshard.errors import InputError
from graphshard.passes.training.add_loss import IGNORED_LABEL
from graphshard.tokenizing.answers import ASSISTANT, Answers, Span
from graphshard.tokenizing.tokenizer import ModelTokenizer
from graphshard.training.data.token_rows import TokenRow
from graphshard.training.text.fields import TextRow

Encoding = Any  # of the package tokenizers


class Objective(Enum):
    NEXT_TOKEN = auto()
    TARGET_TEXT = auto()  # of an encoder and a decoder
    CONTRAST = auto()
    WHOLE_TEXT = auto()  # a label, or the model's own loss


class Passage(NamedTuple):
    """What becomes one sequence."""

    texts: tuple[str, ...]  # one, or a pair
    is_chat: bool = False  # then its template has added the special tokens
    learned: Sequence[Span] | None = None  # None stands for all of it


@dataclass(frozen=True)
class LengthLimit:
    cut_at: int | None  # `--max-length`
    most: int | None  # that the model takes


class RowEncoder:
    def __init__(self, tokenizer: ModelTokenizer, objective: Objective, limit: LengthLimit) -> None:
        self._tokenizer, self._objective, self._limit = tokenizer, objective, limit
        self._answers, self._end = Answers(tokenizer), tokenizer.end_token

    def passages(self, row: TextRow) -> list[Passage]:
        passages = self._passages(row)
        try:
            for passage in passages:
                "".join(passage.texts).encode()
        except UnicodeEncodeError as error:
            half = ascii(error.object[error.start])
            raise InputError(f"its text holds {half}, which is half of a character") from None
        return passages

    def tokenize(self, passages: Sequence[Passage]) -> list[Encoding]:
        """Many at once, on all cores."""
        tokenizer, found = self._tokenizer.tokenizer, {}
        needs_offsets = any(passage.learned for passage in passages)
        encode = tokenizer.encode_batch if needs_offsets else tokenizer.encode_batch_fast
        with self._tokenizer.files.failing("cannot encode the text with"):
            for chats in False, True:
                texts = (passage.texts for passage in passages if passage.is_chat == chats)
                inputs = [each if each[1:] else each[0] for each in texts]
                found[chats] = iter(encode(inputs, add_special_tokens=not chats))
        return [next(found[passage.is_chat]) for passage in passages]

    def encode(
        self, passages: Sequence[Passage], encodings: Sequence[Encoding]
    ) -> tuple[TokenRow, bool]:
        """The row without its label, and whether it was cut."""
        row, is_cut = TokenRow([], []), False
        for passage, encoding in zip(passages, encodings, strict=True):
            ids, types, targets = encoding.ids, encoding.type_ids, None
            parts = encoding.sequence_ids
            if self._objective is Objective.NEXT_TOKEN:
                targets = ids if passage.learned is None else _targets(encoding, passage.learned)
                if passage.learned and not passage.is_chat and self._end not in (None, *ids[-1:]):
                    ids, targets = [*ids, self._end], [*targets, self._end]
                    types, parts = [*types, 0], [*parts, 0]
            elif not ids:
                raise InputError("its text is empty")
            if kept := self._kept(parts):
                ids, types, is_cut = [ids[at] for at in kept], [types[at] for at in kept], True
                targets = targets and [targets[at] for at in kept]
            row.ids.append(ids)
            row.types.append(types)
            row.targets = targets
        if self._objective is Objective.TARGET_TEXT:
            row = TokenRow(row.ids[:1], row.types[:1], targets=row.ids[1])
        return row, is_cut

    def _passages(self, row: TextRow) -> list[Passage]:
        texts, objective = row.texts, self._objective
        if objective in (Objective.CONTRAST, Objective.TARGET_TEXT):
            contrasts = objective is Objective.CONTRAST
            if len(texts) < 2 or (len(texts) > 2 and not contrasts):
                pair = "'anchor' and 'positive'" if contrasts else "'prompt' and 'completion'"
                raise InputError(f"this model and loss need a pair of texts, such as {pair}")
            return [Passage((text,)) for text in texts]
        if len(texts) > 2:
            raise InputError(f"it has {len(texts)} texts, which only --loss contrastive takes")
        if objective is Objective.NEXT_TOKEN and row.messages:
            return [self._chat(row)]
        if row.messages:
            text = self._tokenizer.render(
                row.messages, tools=row.tools, add_generation_prompt=False
            )
            return [Passage((text,), is_chat=True)]
        if objective is Objective.NEXT_TOKEN and row.prompt:
            whole = "".join(texts)
            return [Passage((whole,), learned=[(len(texts[0]), len(whole))])]
        return [Passage(tuple(texts))]

    def _chat(self, row: TextRow) -> Passage:
        roles = [message["role"] for message in row.messages]
        if not (count := roles[row.prompt :].count(ASSISTANT)):
            listed = ", ".join(map(repr, dict.fromkeys(roles[row.prompt :])))
            raise InputError(f"it has nothing to learn: no role is {ASSISTANT!r}, only {listed}")
        text, spans = self._answers.find(row.messages, row.tools)
        if count < roles.count(ASSISTANT):
            spans = spans[len(self._answers.find(row.messages[: row.prompt], row.tools)[1]) :]
        return Passage((text,), is_chat=True, learned=spans)

    def _kept(self, parts: Sequence[int | None]) -> list[int] | None:
        """The places that stay, unless all do. `parts` has each token's text; None if special.

        As in transformers, the special tokens stay, and of a pair the longer text is cut first.
        """
        cut_at, most = self._limit.cut_at, self._limit.most
        if most and min(len(parts), cut_at or len(parts)) > most:
            raise InputError(
                f"it has {len(parts):,} tokens, and the model takes {most:,}: "
                f"give --max-length {most} to cut such rows"
            )
        if not cut_at or len(parts) <= cut_at:
            return None
        counts = Counter(parts)
        if (room := cut_at - counts[None]) < 1:
            raise InputError(f"--max-length {cut_at} leaves no room beside its special tokens")
        short, long = sorted([0, 1], key=lambda part: counts[part])
        counts[short] = min(counts[short], room // 2)
        counts[long] = room - counts[short]
        return list(_first(parts, counts))


def _first(parts: Sequence[int | None], counts: Counter[int | None]) -> Iterator[int]:
    for at, part in enumerate(parts):
        counts[part] -= 1
        if counts[part] >= 0:
            yield at


def _targets(encoding: Encoding, learned: Sequence[Span]) -> list[int]:
    """A token is learned if it overlaps a span, or if the tokenizer has added it after the text."""
    spans, targets = list(reversed(learned)), list[int]()
    has_begun = False
    tokens = zip(encoding.ids, encoding.offsets, encoding.sequence_ids, strict=True)
    for token, (start, end), part in tokens:
        has_begun |= part is not None
        start = min(start, end - 1)  # a tokenizer that trims offsets leaves a space none
        while spans and start >= spans[-1][1]:
            spans.pop()
        is_learned = has_begun if part is None else spans and end > spans[-1][0]
        targets.append(token if is_learned else IGNORED_LABEL)
    return targets
