"""Streamed text, against the tokenizer's decoding of all tokens at once."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from graphshard.generation.detokenizer import Detokenizer

BYTES = [*(bytes([byte]) for byte in "\n é€🙂\ufffd".encode()), b"\xff"]
SPECIAL, UNKNOWN = b"<s>", b"unknown"


class Toy:
    """A tokenizer whose tokens are known by their bytes."""

    def __init__(self, spellings, decoder):
        self.ids = {raw: number for number, raw in enumerate([*spellings, SPECIAL, UNKNOWN])}
        vocabulary = {text: self.ids[raw] for raw, text in spellings.items()}
        self.tokenizer = Tokenizer(models.BPE(vocabulary, []))
        self.tokenizer.add_special_tokens([SPECIAL.decode()])
        self.tokenizer.decoder, self.decoded = decoder, 0

    def __getattr__(self, name):
        return getattr(self.tokenizer, name)

    def decode(self, tokens):
        self.decoded += len(tokens)
        return self.tokenizer.decode(tokens)

    def spell(self, raw):
        return [self.ids[bytes([byte])] for byte in raw]

    def stream(self, prompt, tokens):
        detokenizer = Detokenizer(self, prompt)
        return "".join(map(detokenizer.step, tokens)) + detokenizer.finish()


def byte_fallback():
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    spellings = {raw: f"<0x{raw[0]:02X}>" for raw in BYTES}
    spellings |= {b"a": "a", b" b": "▁b", b"  ": "▁▁", "\ufffd".encode(): "\ufffd"}
    return Toy(spellings, decoders.Sequence([*steps, decoders.Strip(" ", 1)]))


def byte_level():
    shifted = iter(sorted(c for c in pre_tokenizers.ByteLevel.alphabet() if ord(c) > 255))
    plain = set(pre_tokenizers.ByteLevel.alphabet())
    letters = [chr(byte) if chr(byte) in plain else next(shifted) for byte in range(256)]
    tokens = [*BYTES, b"a", b" b", b"\xa9\xc3", b"\x82\xac \xf0\x9f"]
    return Toy({raw: "".join(letters[b] for b in raw) for raw in tokens}, decoders.ByteLevel())


@pytest.fixture(params=[byte_fallback, byte_level])
def toy(request):
    return request.param()


def test_any_tokens_after_a_word(toy):
    draw, prompt = random.Random(0), toy.spell(b"a")
    runs = [[token] for token in toy.ids.values()] + [toy.spell(c.encode()) for c in "é€🙂\ufffd"]
    for _ in range(3000):
        tokens = [token for run in draw.choices(runs, k=draw.randrange(12)) for token in run]
        assert "a" + toy.stream(prompt, tokens) == toy.decode(prompt + tokens)


def test_a_prompt_that_ends_anywhere_in_a_text(toy):
    text = "\n🙂€ é\n".encode()
    for cut in range(1, len(text)):
        whole = text[:cut].decode(errors="ignore")
        found = toy.stream(toy.spell(text[:cut]), [*toy.spell(text[cut:]), toy.ids[b" b"]])
        assert whole + found == text.decode() + " b"


@pytest.mark.parametrize("end", [b"\n", "\ufffd".encode(), "🙂🙂".encode()])
@pytest.mark.parametrize(
    ("raw", "text"), [(b"", ""), (b"\n", "\n"), (b"\xc3", "\ufffd"), (b"\xffa", "\ufffda")]
)
def test_the_prompt_is_never_printed_again(toy, end, raw, text):
    assert toy.stream(toy.spell(end), toy.spell(raw)) == text
    assert toy.stream([*toy.spell(end), toy.ids[SPECIAL]], [toy.ids[b" b"]]) == " b"


@pytest.mark.parametrize("raw", [b"a", b"\xff", "\ufffd".encode(), "🙂".encode()])
def test_work_is_linear(toy, raw):
    tokens = toy.spell(raw * 1000)
    assert len(toy.stream(tokens, tokens)) == 1000
    assert toy.decoded < 12 * len(tokens)
