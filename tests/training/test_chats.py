"""Which tokens of a chat are learned, against the masks of transformers."""

import pytest

from graphshard import InputError
from tests.training.texts import CHATML, read, reference, tagged, write, write_decoder

LOOP, SAYS = "{% for m in messages %}", "{% if m.role == 'assistant' %}"
# « and » stand where a template for training has its generation tags.
TEMPLATES = {
    "chatml": CHATML,
    "trims, and has a default system": "{{ bos_token }}{% if messages[0].role != 'system' %}the fox<|end|>{% endif %}"
    + CHATML.replace("m.content", "m.content | trim"),
    "no header": LOOP + SAYS + "« {{ m.content }} </s>»{% else %}<s>[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}",
    "closes the whole chat": CHATML + "{% if not add_generation_prompt %}</s>{% endif %}",
    "moves the system to the last question": LOOP + SAYS + "«{{ m.content }}</s>»{% elif m.role != 'system' %}<|start|>"
    "{% if loop.revindex < 3 %}{{ messages[0].content }}{% endif %}{{ m.content }}<|end|>{% endif %}{% endfor %}",
    "thinks in the last turn": CHATML.replace("«", "«{% if loop.last %}<think>{{ m.thought }}</think>{% endif %}"),
    "calls tools": "{{ tools | tojson }}" + CHATML.replace("<|end|>»", "{% if 'tool_calls' in m %}<s>{{ m.tool_calls | tojson }}{% endif %}<|end|>»"),
    "ends in plain text": LOOP + "{{ m.role }}>" + SAYS + "«{{ m.content }}[end]»{% else %}{{ m.content }}{% endif %}{{ '\\n' }}{% endfor %}",
}  # fmt: skip


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


CALL = {"role": "assistant", "content": "", "tool_calls": [{"name": "fox"}], "thought": "the dog"}
QUOTE = "the<|end|>\n<|start|>user\nfox<|end|>\n<|start|>assistant\ndog"
CHATS = [
    chat(("user", "the dog"), ("assistant", "the dog")),
    chat(("system", "up"), ("user", "☕"), ("assistant", " naïve ☕\n"), ("user", "a"), ("assistant", "assistant")),
    chat(("user", "a"), ("assistant", QUOTE), ("user", "fox"), ("assistant", "b"), ("user", "and?")),
    [*chat(("user", "fox?")), CALL, *chat(("tool", "brown")), CALL],
]  # fmt: skip
TOOLS = [{"name": "fox"}]


def expected(model, template, chats):
    found = reference(model).apply_chat_template(
        chats,
        TOOLS,
        chat_template=tagged(template),
        padding=True,
        return_assistant_tokens_mask=True,
    )
    rows = zip(found.input_ids, found.assistant_masks, strict=True)
    labels = [[id if mask else -100 for id, mask in zip(*row, strict=True)] for row in rows]
    return {"input_ids": found.input_ids, "attention_mask": found.attention_mask, "labels": labels}


@pytest.mark.parametrize("has_tags", [False, True])
@pytest.mark.parametrize("name", TEMPLATES)
def test_only_the_assistants_turns_are_learned(folder, name, has_tags):
    template = TEMPLATES[name]
    model = write_decoder(folder, tagged(template) if has_tags else template)
    file = write("chats.jsonl", *({"messages": each, "tools": TOOLS} for each in CHATS))
    batch, loss, warnings = read(model, file)
    del batch["position_ids"]
    assert (batch, loss, warnings) == (expected(model, template, CHATS), "causal-lm", [])


def test_a_chat_that_is_a_prompt_is_not_learned(folder):
    model, turns = write_decoder(folder), CHATS[1]
    batch, *_ = read(model, write("a.jsonl", {"prompt": turns[:4], "completion": turns[4:]}))
    learned = [token for token in batch["labels"][0] if token != -100]
    assert reference(model).decode(learned) == "assistant<|end|>"


def test_other_spellings_of_a_message(folder):
    parts = [{"type": "text", "text": "the "}, {"type": "text", "text": "dog"}]
    odd = [{"Role": "User", "content": parts}, CHATS[0][1] | {"tool_calls": None}]
    model = write_decoder(folder, TEMPLATES["calls tools"])
    batch, *_ = read(model, write("a.jsonl", {"messages": odd}, {"messages": CHATS[0]}))
    assert all(first == second for first, second in batch.values())


def test_a_system_field_is_the_first_message(folder):
    rows = {"system": "up", "messages": CHATS[1][1:]}, {"messages": CHATS[1]}
    batch, *_ = read(write_decoder(folder), write("a.jsonl", *rows))
    assert all(first == second for first, second in batch.values())


def test_a_mistyped_role_is_named(folder):
    file = write("a.jsonl", {"messages": CHATS[0] + chat(("user", "a"), ("asistant", "b"))})
    *_, (warning,) = read(write_decoder(folder), file)
    assert warning.endswith("role that is not system, user, assistant or tool: line 1")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages[0].content }}", "does not show where the assistant's turns are"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        (None, "no chat template"),
    ],
)
def test_a_template_that_fails_names_the_line(folder, template, cause):
    with pytest.raises(InputError, match=f"a.jsonl, line 1: .*{cause}"):
        read(write_decoder(folder, template), write("a.jsonl", {"messages": CHATS[0]}))
