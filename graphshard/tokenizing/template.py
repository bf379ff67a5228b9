"""Chat templates: finding a model's own, and rendering it as transformers does."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.runtime
import jinja2.sandbox
import jinja2.utils

from graphshard.tokenizing.files import ModelFiles

Message = Mapping[str, Any]
_NAMED = "additional_chat_templates"


def find_template(files: ModelFiles, tokenizer_config: Mapping[str, Any]) -> str:
    """The template named "default". Template files replace all that the tokenizer's config has."""
    for name in f"{_NAMED}/default.jinja", "chat_template.jinja":
        if (text := files.text(name)) is not None:
            return text
    names = [path.stem for path in files.folder.glob(f"{_NAMED}/*.jinja")] if files.folder else []
    found = dict.fromkeys(names) or tokenizer_config.get("chat_template")
    if isinstance(found, str):
        return found
    if not found:
        raise ValueError("it has no chat template: give plain text, not --chat or messages")
    named = found if isinstance(found, dict) else {each["name"]: each["template"] for each in found}
    if "default" not in named:
        raise ValueError(f"none of its chat templates is the default: {', '.join(sorted(named))}")
    return str(named["default"])


def render(template: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    usual = {"tools": None, "documents": None, "add_generation_prompt": True}
    return _compiled(template).render({**usual, **variables}, messages=messages)


@lru_cache(4)
def _compiled(template: str) -> jinja2.Template:
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(
        raise_exception=_refuse,
        strftime_now=lambda format: datetime.now().strftime(format),
        dict=_Dict(),
        namespace=_Namespace,
    )
    return sandbox.from_string(template)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training.

    It adds nothing to the text, unless the variable `generation_mark` is given to go around them.
    """

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_body"), [], [], body, lineno=line)

    @jinja2.pass_context
    def _body(self, context: jinja2.runtime.Context, caller: Any) -> str:
        mark = context.get("generation_mark", "")
        return f"{mark}{caller()}{mark}"


class _Dict:
    """The class `dict` itself would lend a template its methods that change things."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *pairs: Any, **entries: Any) -> dict[Any, Any]:
        return dict(*pairs, **entries)


class _Namespace(jinja2.utils.Namespace):
    """Takes no private names, such as `__html__`, which code outside the sandbox would call."""

    def __init__(self, /, *pairs: Any, **entries: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **entries).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            _refuse(f"a chat template may not set the private name {name!r}")
        super().__setitem__(name, value)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
