"""The requests of OpenAI's API as they are understood here, and its form of errors."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from graphshard.errors import InputError

MAX_CHOICES = 128  # of a request: its prompts times `n`
MAX_INPUTS = 2048  # of a request for embeddings
_CHARACTERS_A_TOKEN, _SHORT_TEXT = 32, 100_000

Json = dict[str, Any]
Texts = str | list[str | int | list[int]]
Count = Annotated[int, Meta(ge=0, le=2**31)]
Share = Annotated[float, Meta(ge=0, le=1)]
Top = Annotated[int, Meta(ge=0, le=20)]
StopText = Annotated[str, Meta(min_length=1, max_length=256)]

# These say who asks, or how to bill and route: no value changes the answer.
_IGNORED = {
    "model",
    "user",
    "metadata",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "parallel_tool_calls",
}
# What is not supported, with the values at which it does nothing. Any field may be null.
_INERT: dict[str, list[Any]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "best_of": [1],
    "suffix": [""],
    "echo": [False],
    "store": [False],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "tool_calls": [[]],
    "annotations": [[]],
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = kinds.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        return cls(400 if isinstance(error, InputError) else 500, str(error))


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class GenerationBody(Struct, kw_only=True):
    max_tokens: Count | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_p: Share | None = None
    seed: int | None = None
    stop: StopText | Annotated[list[StopText], Meta(max_length=16)] = []
    logit_bias: Annotated[
        dict[Count, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=1024)
    ] = {}
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    # vLLM's additions
    top_k: Annotated[int, Meta(ge=-1, le=2**31)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    min_tokens: Count | None = None
    ignore_eos: bool = False


class CompletionBody(GenerationBody, kw_only=True):
    prompt: Texts
    max_tokens: Count = 16
    logprobs: Top | None = None
    echo: bool = False


class TextPart(Struct, forbid_unknown_fields=True):
    type: Literal["text"]
    text: str


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: Annotated[str, Meta(max_length=64)] = ""


class ChatBody(GenerationBody, kw_only=True):
    messages: Annotated[list[Json], Meta(min_length=1, max_length=4096)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Top = 0


class EmbeddingBody(Struct):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


Body = TypeVar("Body", bound=Struct)


def parse(content: bytes, kind: type[Body]) -> Body:
    try:
        fields = msgspec.json.decode(content, type=Json)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ApiError(400, f"the body is no JSON object in UTF-8: {error}") from None
    return convert(fields, kind)


def convert(fields: Mapping[str, Any], kind: type[Body], where: str = "") -> Body:
    """Refuses any field that `kind` lacks, unless it cannot change the answer."""
    given = {name: value for name, value in fields.items() if value is not None}
    for name, value in given.items():
        known = name in kind.__struct_fields__ or name in _IGNORED
        if not (known or value in _INERT.get(name, ())):
            param = f"{where}{name:.60}"
            message = f"`{param}` is not supported: leave it out"
            raise ApiError(400, message, "unsupported_parameter", param)
    try:
        return msgspec.convert(given, kind, str_keys=True)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).partition(" - at `")
        param = (where + path.removeprefix("$.").rstrip("`")).rstrip(".")
        message = f"`{param}`: {cause:.200}" if param else cause
        raise ApiError(400, message, "invalid_value", param or None) from None


def listed(texts: Texts, param: str, most: int) -> list[str | list[int]]:
    """One text, one list of token ids, or several of either, as several."""
    if isinstance(texts, str):
        return [texts]
    if ids := [each for each in texts if isinstance(each, int)]:
        if len(ids) < len(texts):
            raise ApiError(400, f"`{param}` mixes token ids with texts or lists", param=param)
        return [ids]
    if not 1 <= len(texts) <= most:
        raise ApiError(400, f"`{param}` has {len(texts)} items: give 1 to {most}", param=param)
    return [each for each in texts if not isinstance(each, int)]


def tokenized(
    text: str | list[int], encode: Callable[[str], list[int]], most: int, param: str
) -> list[int]:
    """At most `most` tokens. A text that is far too long is refused without the work."""
    if isinstance(text, str):
        check_characters(len(text), most, param)
        text = encode(text)
    check_tokens(len(text), most, param)
    return text


def check_tokens(count: int, most: int, param: str) -> None:
    if count > most:
        raise _too_long(f"{count} tokens", most, param)
    if not count:
        raise ApiError(400, f"`{param}` is empty", param=param)


def check_characters(count: int, most_tokens: int, param: str) -> None:
    if count > max(_SHORT_TEXT, _CHARACTERS_A_TOKEN * most_tokens):
        raise _too_long(f"{count} characters", most_tokens, param)


def _too_long(size: str, most: int, param: str) -> ApiError:
    message = f"`{param}` has {size}, but the context has room for {most} tokens"
    return ApiError(400, message, "context_length_exceeded", param)
