"""From text to token ids and back, with the settings that a model generates by."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from graphshard.errors import InputError
from graphshard.format.files import PathLike
from graphshard.generation.config import GenerationConfig
from graphshard.generation.sampling import Sampling
from graphshard.generation.text import TextStream
from graphshard.tokenizing.tokenizer import ModelTokenizer

if TYPE_CHECKING:
    from graphshard.tokenizing.template import Message

_LONG_TEXT = 10_000  # characters


class Vocabulary(ModelTokenizer):
    def __init__(self, source: PathLike) -> None:
        super().__init__(source)
        with self.files.failing("cannot load the tokenizer"):
            self.generation_config = GenerationConfig(self.files.json)

    def encode(self, text: str, *, chat: bool) -> list[int]:
        if chat:
            return self.encode_chat([{"role": "user", "content": text}])
        return self._encode(text, add_special_tokens=True)

    def encode_chat(self, messages: Sequence[Message], system: str | None = None) -> list[int]:
        """The tokens of `messages` in the chat template, up to where the answer begins."""
        is_list = isinstance(messages, list | tuple) and messages
        if not (is_list and all(isinstance(m, Mapping) and "role" in m for m in messages)):
            raise InputError('give messages as a list such as [{"role": "user", "content": "Hi"}]')
        if system is not None:
            if messages[0]["role"] == "system":
                raise InputError("the messages begin with a system message: leave out --system")
            messages = [{"role": "system", "content": system}, *messages]
        with self.files.failing("cannot encode the prompt with"):
            for message in messages:
                self._refuse_control_tokens(str(message.get("content")))
        return self._encode(self.render(messages), add_special_tokens=False)

    def text_after(self, prompt: Sequence[int], stop: Sequence[str] = ()) -> TextStream:
        from graphshard.generation.detokenizer import Detokenizer  # needs the extra

        return TextStream(Detokenizer(self.tokenizer, prompt), stop)

    def sampling(self, given: Mapping[str, Any], follow_config: bool = True) -> Sampling:
        """The settings `given`, and for the rest the model's, or only its end-of-text tokens."""
        settings, config = dict(given), self.generation_config
        if "eos_token_id" not in given:
            settings["eos_token_id"] = tuple(sorted(self.end_tokens()))
        if "decoder_start_token_id" not in given:
            settings["decoder_start_token_id"] = config.start_tokens()
        return config.fill(settings) if follow_config else Sampling(**settings)

    def end_tokens(self) -> set[int]:
        own = self.token_id("eos_token")
        return {*self.generation_config.end_tokens(), *([] if own is None else [own])}

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        with self.files.failing("cannot encode the prompt with"):
            text.encode()  # names a byte of the command line that is not text
            options = {"add_special_tokens": add_special_tokens}
            if len(text) > _LONG_TEXT:  # only a batch lets other threads run meanwhile
                return list(self.tokenizer.encode_batch_fast([text], **options)[0].ids)
            return list(self.tokenizer.encode(text, **options).ids)
