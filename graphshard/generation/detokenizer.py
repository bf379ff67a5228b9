"""From tokens to text, piece by piece."""

import codecs
import re
from collections.abc import Sequence

from tokenizers import Tokenizer

_BROKEN = "\ufffd"
_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_CONTEXT = 4  # tokens that hold the longest character, at a byte each


class Detokenizer:
    """The pieces, joined, are what the tokenizer decodes after the prompt.

    Text is held back while a later token can change it. That is a last U+FFFD, which may be the
    start of a character, and a run of byte-fallback tokens, all of which decode as U+FFFD if one
    is amiss. New tokens are decoded behind a few old ones, which decide on their leading space.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._special = {token for token, entry in added.items() if entry.special}
        self._window = list(filter(self._is_text, prompt))[-_CONTEXT:]
        if self._window and self._byte(self._window[-1]):
            self._start_after_bytes()
        else:
            text = self._decode()
            self._given = len(text.removesuffix(_BROKEN))
            self._prompt_rest = text[self._given :]

    def step(self, token: int) -> str:
        """The text that `token` settles."""
        if not self._is_text(token):
            return ""
        self._window.append(token)
        if self._byte(token):
            return ""
        piece = self._unseen(self._decode().removesuffix(_BROKEN))
        del self._window[:-_CONTEXT]
        self._given = len(self._decode().removesuffix(_BROKEN))
        return piece

    def finish(self) -> str:
        """The text that is still held back."""
        return self._unseen(self._decode())

    def _start_after_bytes(self) -> None:
        """Swap the prompt's whole characters for a plain token, so that no new byte spoils them."""
        utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        utf8.decode(b"".join(self._byte(token) or b" " for token in self._window))
        begun = self._window[len(self._window) - len(utf8.getstate()[0]) :]
        texts = filter(self._is_text, range(self._tokenizer.get_vocab_size()))
        self._window = next(([token] for token in texts if not self._byte(token)), [])
        self._given, self._prompt_rest = len(self._decode()), _BROKEN * len(begun)
        self._window += begun

    def _unseen(self, text: str) -> str:
        """A character that the prompt only begins is new if it comes out whole."""
        if piece := text[self._given :]:
            piece, self._prompt_rest = piece.removeprefix(self._prompt_rest), ""
        return piece

    def _decode(self) -> str:
        return str(self._tokenizer.decode(self._window))

    def _is_text(self, token: int) -> bool:
        return token not in self._special and self._tokenizer.id_to_token(token) is not None

    def _byte(self, token: int) -> bytes:
        found = _BYTE.fullmatch(self._tokenizer.id_to_token(token) or "")
        return bytes.fromhex(found[1]) if found else b""
