"""From text to token ids and back, by a Hugging Face tokenizer's files."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from graphshard.errors import InputError
from graphshard.format.files import PathLike

try:
    import huggingface_hub.errors
    import jinja2.sandbox
    import tokenizers
except ImportError as missing:
    raise InputError(
        f"a tokenizer needs {missing.name}: run `pip install tokenizers huggingface-hub jinja2`"
    ) from None

_TOKENIZER = "tokenizer.json"


class Vocabulary:
    def __init__(self, source: PathLike) -> None:
        """`source` is a folder, the tokenizer.json in one, or a name on the Hugging Face Hub."""
        self._source, path = os.fspath(source), Path(source)
        self._folder = path.parent if path.is_file() else path if path.is_dir() else None
        with self._failing("cannot load the tokenizer"):
            if not self._folder and (path.is_absolute() or self._source.startswith(".")):
                raise FileNotFoundError("no such file or folder")
            text = self._read(path.name if path.is_file() else _TOKENIZER)
            if text is None:
                raise FileNotFoundError(f"no {_TOKENIZER} is to be found under that path or name")
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
            self._tokenizer.no_truncation()
            self._tokenizer.no_padding()
            self._settings = self._json("tokenizer_config.json")

    def encode(self, text: str, *, chat: bool) -> list[int]:
        with self._failing("cannot encode the prompt with"):
            text.encode()  # names a byte of the command line that is not text
            rendered = self._as_chat(text) if chat else text
            return list(self._tokenizer.encode(rendered, add_special_tokens=not chat).ids)

    def stream(self, prompt: Sequence[int]) -> Callable[[int], str]:
        """Gives the text that each token after `prompt` completes, in whole characters."""
        stream = tokenizers.decoders.DecodeStream(list(prompt), skip_special_tokens=True)
        return lambda token: stream.step(self._tokenizer, token) or ""

    def end_tokens(self) -> set[int]:
        with self._failing("cannot read the end-of-text tokens of"):
            listed = self._json("generation_config.json").get("eos_token_id")
            if listed is None:
                builder = self._json("genai_config.json").get("model") or self._json("config.json")
                listed = builder.get("eos_token_id")
            own = self._tokenizer.token_to_id(self._special_tokens().get("eos_token", ""))
            found = {own, *(listed if isinstance(listed, list) else [listed])}
        return {token for token in found if isinstance(token, int)}

    def _as_chat(self, text: str) -> str:
        def refuse(message: str) -> NoReturn:
            raise ValueError(message)

        template = self._read("chat_template.jinja") or self._settings.get("chat_template")
        if not isinstance(template, str):
            refuse("it has no chat template: leave out --chat")
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        return sandbox.from_string(template).render(
            self._special_tokens(),
            messages=[{"role": "user", "content": text}],
            add_generation_prompt=True,
            raise_exception=refuse,
        )

    def _special_tokens(self) -> dict[str, str]:
        return {
            key: token["content"] if isinstance(token, dict) else token
            for key, token in self._settings.items()
            if key.endswith("_token") and isinstance(token, str | dict)
        }

    def _json(self, name: str) -> dict[str, Any]:
        return dict(json.loads(self._read(name) or "{}"))

    def _read(self, name: str) -> str | None:
        try:
            folder = self._folder
            path = folder / name if folder else huggingface_hub.hf_hub_download(self._source, name)
            return Path(path).read_text("utf-8-sig")
        except (FileNotFoundError, huggingface_hub.errors.EntryNotFoundError):
            return None

    @contextmanager
    def _failing(self, action: str) -> Iterator[None]:
        """These libraries raise errors of every class, Exception itself too."""
        try:
            yield
        except Exception as error:
            cause = str(error).strip().split("\n")[0]
            raise InputError(f"{action} {self._source}: {cause}") from None
