"""From text to token ids and back, by a Hugging Face tokenizer's files."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from graphshard.errors import InputError
from graphshard.format.files import PathLike
from graphshard.generation.config import GenerationConfig
from graphshard.generation.sampling import Sampling
from graphshard.generation.text import TextStream

try:
    import tokenizers

    from graphshard.generation.detokenizer import Detokenizer
    from graphshard.generation.files import ModelFiles
    from graphshard.generation.template import Message, find_template, render
except ImportError as missing:
    raise InputError(
        f"a tokenizer needs {missing.name}: run `pip install tokenizers huggingface-hub jinja2`"
    ) from None

_LONG_TEXT = 10_000  # characters
_TOKEN_OPTIONS = "single_word", "lstrip", "rstrip", "normalized", "special"


class Vocabulary:
    def __init__(self, source: PathLike) -> None:
        """`source` is a folder, the tokenizer.json in one, or a name on the Hugging Face Hub."""
        self.files = files = ModelFiles(source)
        with files.failing("cannot load the tokenizer"):
            if (text := files.text(files.tokenizer)) is None:
                raise FileNotFoundError("no tokenizer.json is to be found under that path or name")
            self.tokenizer = tokenizers.Tokenizer.from_str(text)
            self.tokenizer.no_truncation()
            self.tokenizer.no_padding()
            self._settings = files.json("tokenizer_config.json")
            if "added_tokens_decoder" not in self._settings:  # from before that entry replaced it
                self._settings |= files.json("special_tokens_map.json")
            self._special_tokens = _special_tokens(self._settings)
            self._add_listed_tokens()
            self.generation_config = GenerationConfig(files.json)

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

    def render(self, messages: Sequence[Message]) -> str:
        with self.files.failing("cannot apply the chat template of"):
            return render(self._template, messages, self._special_tokens)

    def text_after(self, prompt: Sequence[int], stop: Sequence[str] = ()) -> TextStream:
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
        own = self.tokenizer.token_to_id(self._special_tokens.get("eos_token", ""))
        return {*self.generation_config.end_tokens(), *([] if own is None else [own])}

    @cached_property
    def _template(self) -> str:
        return find_template(self.files, self._settings)

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        with self.files.failing("cannot encode the prompt with"):
            text.encode()  # names a byte of the command line that is not text
            options = {"add_special_tokens": add_special_tokens}
            if len(text) > _LONG_TEXT:  # only a batch lets other threads run meanwhile
                return list(self.tokenizer.encode_batch_fast([text], **options)[0].ids)
            return list(self.tokenizer.encode(text, **options).ids)

    def _add_listed_tokens(self) -> None:
        """The config may name added tokens that tokenizer.json lacks."""
        known = {token.content for token in self.tokenizer.get_added_tokens_decoder().values()}
        listed = self._settings.get("added_tokens_decoder", {})
        entries = [listed[number] for number in sorted(listed, key=int)]
        entries += [{"content": text, "special": True} for text in self._special_tokens.values()]
        for entry in entries:
            if entry["content"] not in known:
                known.add(entry["content"])
                options = {name: entry[name] for name in _TOKEN_OPTIONS if name in entry}
                self.tokenizer.add_tokens([tokenizers.AddedToken(entry["content"], **options)])

    def _refuse_control_tokens(self, text: str) -> None:
        if self._settings.get("sanitize_control_tokens"):
            for token in self.tokenizer.get_added_tokens_decoder().values():
                if token.special and token.content in text:
                    raise ValueError(f"it sets sanitize_control_tokens: leave out {token.content}")


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """The text of each token that has a name, such as `bos_token`."""
    named = {name: token for name, token in settings.items() if name.endswith("_token")}
    for group in "model_specific_special_tokens", "extra_special_tokens":
        if isinstance(settings.get(group), dict):
            named |= settings[group]
    return {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in named.items()
        if isinstance(token, str | dict)
    }
