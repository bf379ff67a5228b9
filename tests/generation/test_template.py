"""Chat templates, against transformers."""

import json

import pytest
import tokenizers

from graphshard.errors import InputError
from graphshard.generation.vocabulary import Vocabulary

transformers = pytest.importorskip("transformers")

TEXT = "<b> & 'é' {{ 1 }} </s>"
ECHO = "{{ messages[0].content }}"
NAMES = "{{ bos_token }}|{{ eos_token }}|{{ pad_token is defined }}|{{ image_token }}" + ECHO
MORE = "additional_chat_templates"


def write(folder, config, files=()):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, [])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(["<s>", "<img>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, text in {"tokenizer_config.json": json.dumps(config), **dict(files)}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return Vocabulary(folder)


def assert_as_transformers(folder, config, files=()):
    vocabulary, chat = write(folder, config, files), [{"role": "user", "content": TEXT}]
    apply = transformers.PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template
    assert vocabulary.render(chat) == apply(chat, add_generation_prompt=True, tokenize=False)
    assert vocabulary.encode(TEXT, chat=True) == apply(chat, add_generation_prompt=True).input_ids


@pytest.mark.parametrize(
    "template",
    [
        "{% if strftime_now is defined %}{{ strftime_now('%b %Y') }}{% else %}Jul 2024{% endif %}",
        "{% set x = 1 %}\n  {% generation %}\n{% set x = 2 %}{{ x }}\n  {%- endgeneration %}\n{{ x }}\n",
        "{{ messages | tojson }}{{ messages | tojson(true) }}{{ messages | tojson(indent=2) }}",
        "{{ messages[0] | tojson(separators=(',', ':'), sort_keys=true) }}",
        "{{ tools is none }} {{ documents is none }} {{ add_generation_prompt }} {{ other is defined }}",
        "{% for n in range(9) %}{% if n == 1 %}{% continue %}{% elif n == 4 %}{% break %}{% endif %}{{ n }}{% endfor %}",
        "{% set n = namespace(self=1) %}{% set n.b = dict(c=2) %}{{ n.self }}{{ n.b }}{{ dict.fromkeys('ab') }}",
    ],
)
def test_the_language(tmp_path, template):
    assert_as_transformers(tmp_path, {"chat_template": template})


@pytest.mark.parametrize(
    ("template", "files"),
    [
        ([{"name": "tool_use", "template": "no"}, {"name": "default", "template": ECHO}], {}),
        ({"rag": "no", "default": ECHO}, {}),
        ("no", {"chat_template.jinja": f"é\r\n{ECHO}\r\n"}),
        ("no", {"chat_template.jinja": ECHO, f"{MORE}/tool_use.jinja": "no"}),
        ("no", {"chat_template.jinja": "no", f"{MORE}/default.jinja": ECHO}),
    ],
)
def test_which_template(tmp_path, template, files):
    assert_as_transformers(tmp_path, {"chat_template": template}, files)


OLD_MAP = {"special_tokens_map.json": json.dumps({"bos_token": {"content": "<s>"}})}


@pytest.mark.parametrize(
    ("config", "files"),
    [
        ({"bos_token": {"__type": "AddedToken", "content": "<s>"}, "pad_token": None}, {}),
        ({"eos_token": "</s>", "image_token": "<img>", "add_bos_token": True}, {}),
        ({"extra_special_tokens": {"image_token": "<img>"}}, {}),
        ({"bos_token": "<img>"}, OLD_MAP),
        ({"added_tokens_decoder": {"258": {"content": "</s>", "lstrip": True}}}, OLD_MAP),
    ],
)
def test_special_tokens(tmp_path, config, files):
    assert_as_transformers(tmp_path, config | {"chat_template": NAMES}, files)


@pytest.mark.parametrize(
    ("config", "files", "message"),
    [
        ({"chat_template": "{{ raise_exception('Roles must alternate') }}"}, {}, "must alternate"),
        ({"chat_template": "{{ messages.append(1) }}"}, {}, "unsafe"),
        ({"chat_template": "{{ dict.clear(messages[0]) }}"}, {}, "no attribute 'clear'"),
        ({"chat_template": "{{ namespace(_a=1) }}"}, {}, "private name '_a'"),
        ({"chat_template": ECHO}, {f"{MORE}/rag.jinja": ECHO}, "is the default: rag"),
        ({"chat_template": ECHO, "sanitize_control_tokens": True}, {}, "leave out <s>"),
    ],
)
def test_refusals(tmp_path, config, files, message):
    with pytest.raises(InputError, match=message):
        write(tmp_path, config, files).encode("<s>", chat=True)
