"""A model's tokenizer and chat template, loaded as transformers loads them."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from graphshard.errors import InputError
from graphshard.format.files import PathLike

try:
    import tokenizers

    from graphshard.tokenizing.files import ModelFiles
    from graphshard.tokenizing.template import Message, find_template, render
except ImportError as missing:
    raise InputError(
        f"a tokenizer needs {missing.name}: run `pip install tokenizers huggingface-hub jinja2`"
    ) from None

_TOKEN_OPTIONS = "single_word", "lstrip", "rstrip", "normalized", "special"


class ModelTokenizer:
    """It neither pads nor truncates, whatever its tokenizer.json says."""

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

    def token_id(self, name: str) -> int | None:
        """Of a token such as "eos_token", if there is one."""
        found: int | None = self.tokenizer.token_to_id(self._special_tokens.get(name, ""))
        return found

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        """The text of `messages`: by default, up to where the assistant's answer begins."""
        with self.files.failing("cannot apply the chat template of"):
            return render(self._template, messages, self._special_tokens | variables)

    @cached_property
    def end_token(self) -> int | None:
        """GPT-2's tokenizer names none, and leaves it to the model's config."""
        if (own := self.token_id("eos_token")) is not None:
            return own
        match self.files.json("config.json").get("eos_token_id"):
            case int(stated) | [int(stated), *_]:
                return stated
        return None

    @cached_property
    def context_length(self) -> int | None:
        """The most tokens that the model takes, if its files say."""
        stated = (
            self._settings.get("model_max_length"),
            self.files.json("config.json").get("max_position_embeddings"),
        )
        # transformers writes 1e30 where a tokenizer has no limit.
        return min((n for n in stated if isinstance(n, int) and n < 1e9), default=None)

    @cached_property
    def _template(self) -> str:
        return find_template(self.files, self._settings)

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
