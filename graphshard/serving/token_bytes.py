"""What a single token stands for, which may be less than a character."""

import re
from functools import lru_cache

from tokenizers import Tokenizer

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE spells the visible bytes of Latin-1 as themselves, and the rest from U+0100 on.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_LEVEL = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + at): byte for at, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}


class TokenBytes:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self.special = {token for token, entry in added.items() if entry.special}
        self._added = {token: entry.content for token, entry in added.items()}
        # A token keeps its leading space only behind another.
        self._before = tokenizer.encode("a", add_special_tokens=False).ids[-1:]
        self._skipped = len(tokenizer.decode(self._before))
        self.of = lru_cache(1 << 16)(self._of)

    def text(self, token: int) -> str:
        """As OpenAI's API spells a token."""
        try:
            return self.of(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.of(token))

    def _of(self, token: int) -> bytes:
        if token in self._added:
            return str(self._added[token]).encode()
        text: str = self._tokenizer.decode([*self._before, token])[self._skipped :]
        if "\ufffd" in text:
            piece = self._tokenizer.id_to_token(token) or ""
            if found := _BYTE_FALLBACK.fullmatch(piece):
                return bytes.fromhex(found[1])
            if set(piece) <= _BYTE_LEVEL.keys():
                return bytes(_BYTE_LEVEL[character] for character in piece)
        return text.encode()
