"""What a model's generation_config.json says about the choice of tokens."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from graphshard.errors import InputError
from graphshard.generation.sampling import Sampling, Tokens

ReadJson = Callable[[str], dict[str, Any]]
_FILLER_TOP_K = 50  # what tools write where the model's authors chose none


def _tokens(listed: Any) -> Tokens:
    tokens = tuple(map(operator.index, listed if isinstance(listed, list) else [listed]))
    if any(abs(token) >= 2**31 for token in tokens):
        raise ValueError
    return tokens


def _words(listed: Any) -> Tokens:
    first, *rest = _tokens(listed)
    return (first, *rest)


def _decay(pair: Any) -> tuple[int, float]:
    start, factor = pair
    return operator.index(start), float(factor)


# How to read each setting that is followed.
_FOLLOWED: dict[str, Callable[[Any], Any]] = {
    "repetition_penalty": float,
    "no_repeat_ngram_size": operator.index,
    "sequence_bias": lambda pairs: tuple({_words(ids): float(by) for ids, by in pairs}.items()),
    "bad_words_ids": lambda listed: tuple(map(_words, listed)),
    "suppress_tokens": _tokens,
    "begin_suppress_tokens": _tokens,
    "min_length": operator.index,
    "min_new_tokens": operator.index,
    "forced_bos_token_id": _tokens,
    "forced_eos_token_id": _tokens,
    "exponential_decay_length_penalty": _decay,
    "remove_invalid_values": bool,
}
_FOLLOWED_IN_SAMPLING: dict[str, Callable[[Any], Any]] = {
    "top_k": lambda k: operator.index(k) or None,
    "top_p": float,
    "min_p": float,
}
# The other settings that change tokens, each with the value at which it does nothing.
_REFUSED: dict[str, Any] = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "constraints": None,
    "force_words_ids": None,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "assistant_ensemble_weight": None,
    "token_healing": False,
    "watermarking_config": None,
    "stop_strings": [],
    "max_time": None,
}
_REFUSED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


class GenerationConfig:
    def __init__(self, read: ReadJson) -> None:
        """`read` gives the entries of a file in the model's folder, and none if it is missing."""
        self._file = "generation_config.json"
        self._entries = _stated(read(self._file))
        if "eos_token_id" not in self._entries:
            file, entries = _older_config(read)
            if self._entries:
                self._entries["eos_token_id"] = entries.get("eos_token_id", [])
            else:
                self._file, self._entries = file, entries

    def end_tokens(self) -> Tokens:
        tokens: Tokens = self._read("eos_token_id", _tokens) if self._has("eos_token_id") else ()
        return tokens

    def start_tokens(self) -> Tokens:
        """What the decoder of an encoder-decoder goes on from."""
        names = filter(self._has, ("decoder_start_token_id", "bos_token_id"))
        return next((self._read(name, _tokens)[:1] for name in names), ())

    def fill(self, given: Mapping[str, Any]) -> Sampling:
        """The settings `given` by the caller, and the model's for the rest."""
        sampling = Sampling(**given)
        samples = bool(sampling.temperature)
        refused = _REFUSED | (_REFUSED_IN_SAMPLING if samples else {})
        for name, value in self._entries.items():
            lossy_cache = (name, value) == ("cache_implementation", "quantized")
            if lossy_cache or value != refused.get(name, value):
                raise self._refusal(name, "is not supported")
        for name, reader in (_FOLLOWED | (_FOLLOWED_IN_SAMPLING if samples else {})).items():
            if self._has(name) and name not in given:
                value = self._read(name, reader)
                try:
                    sampling = replace(sampling, **{name: value})
                except InputError:
                    raise self._refusal(name, "is out of range") from None
        return sampling

    def _has(self, name: str) -> bool:
        return name in self._entries

    def _read(self, name: str, reader: Callable[[Any], Any]) -> Any:
        try:
            return reader(self._entries[name])
        except (TypeError, ValueError, OverflowError):
            raise self._refusal(name, "is malformed") from None

    def _refusal(self, name: str, cause: str) -> InputError:
        way_out = "" if name == "eos_token_id" else ", or pass --no-generation-config"
        setting = f"{name} to {self._entries[name]!r:.60}"
        return InputError(f"{self._file} sets {setting}, which {cause}: change it there{way_out}")


def _older_config(read: ReadJson) -> tuple[str, dict[str, Any]]:
    """Where the settings are in a folder from onnxruntime-genai, or from early transformers."""
    if builder := read(file := "genai_config.json"):
        entries = _stated(builder.get("model")) | _stated(builder.get("search"))
    else:
        model = read(file := "config.json")
        entries = _stated(model.get("text_config")) | _stated(model)
        if entries.get("force_bos_token_to_be_generated"):
            entries["forced_bos_token_id"] = entries.get("bos_token_id", [])
    if entries.get("top_k") == _FILLER_TOP_K:
        del entries["top_k"]
    return file, entries


def _stated(entries: Mapping[str, Any] | None) -> dict[str, Any]:
    return {name: value for name, value in (entries or {}).items() if value is not None}
