"""Completions and chats through the `openai` package, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import tokenizers

from graphshard.serving.token_bytes import TokenBytes
from tests.serving.running import CHAT, COMPLETIONS, EMBEDDINGS, events
from tests.serving.tiny import CONTEXT, TEXT

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai, of plain completions

GREEDY = {"model": "any", "temperature": 0, "max_tokens": 12}
HELLO = [{"role": "system", "content": "the dog"}, {"role": "user", "content": "café ☕"}]


class Reference:
    def __init__(self, folder):
        import transformers

        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)

    def after(self, prompt, count=12, **settings):
        ids = self.model.lm_head.weight.new_tensor([prompt]).long()
        found = self.model.generate(ids, max_new_tokens=count, do_sample=False, **settings)
        return found[0, len(prompt) :].tolist()

    def text(self, tokens):
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def completion(self, text, count=12, **settings):
        return self.text(self.after(self.tokenizer.encode(text), count, **settings))

    def logprobs(self, tokens):
        ids = self.model.lm_head.weight.new_tensor([tokens]).long()
        return self.model(ids).logits[0].log_softmax(-1)


@pytest.fixture(scope="module")
def reference(llama):
    return Reference(llama)


def test_concurrent_clients_get_the_greedy_text(server, reference):
    prompts = [TEXT[:length] for length in range(3, 67, 8)]
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda p: server.client.completions.create(prompt=p, **GREEDY), prompts)
    for prompt, answer in zip(prompts, answers, strict=True):
        new = reference.after(ids := reference.tokenizer.encode(prompt))
        assert answer.choices[0].text == reference.text(new)
        assert answer.choices[0].finish_reason == ("stop" if new[-1] == 0 else "length")
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(ids), len(new))


def test_a_chat_goes_through_the_template_whole_or_streamed(server, reference):
    ids = reference.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    expected = reference.text(reference.after(ids))
    whole = server.client.chat.completions.create(messages=HELLO, **GREEDY)
    assert (whole.choices[0].message.role, whole.choices[0].message.content) == (
        "assistant",
        expected,
    )
    in_parts = [
        {"role": "developer", "content": "the dog"},
        {"role": "user", "content": [{"type": "text", "text": "café ☕"}]},
    ]
    usage = {"include_usage": True}
    with server.client.chat.completions.stream(
        messages=in_parts, stream_options=usage, **GREEDY
    ) as stream:
        deltas = [event.delta for event in stream if event.type == "content.delta"]
        streamed = stream.current_completion_snapshot
    assert len(deltas) > 3 and "".join(deltas) == expected
    assert streamed.choices[0].message.role == "assistant"
    assert streamed.usage.total_tokens == whole.usage.total_tokens == len(ids) + 12
    assert streamed.usage.prompt_tokens_details.cached_tokens == len(ids) - 1
    again = [*HELLO, whole.choices[0].message, {"role": "user", "content": "and then"}]
    assert server.client.chat.completions.create(messages=again, **GREEDY).choices


def test_choices_are_ordered_by_prompt_and_repeat_with_a_seed(server):
    def texts(prompt, **fields):
        answer = server.client.completions.create(model="any", prompt=prompt, **fields)
        assert [each.index for each in answer.choices] == list(range(len(answer.choices)))
        return [each.text for each in answer.choices]

    both = texts(["the", "fox"], n=3, seed=-5)
    assert len(set(both)) == 6
    assert both == texts("the", n=3, seed=-5) + texts("fox", n=3, seed=-5)
    assert texts("the", n=3) != texts("the", n=3)
    streamed = [""] * 6
    for chunk in server.client.completions.create(
        model="any", prompt=["the", "fox"], n=3, seed=-5, stream=True
    ):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == both


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_text_ends_the_choice_and_is_left_out(server, reference, stream):
    text = reference.completion("the quick", 40)
    stop = next(text[n : n + 3] for n in range(4, len(text)) if text[n : n + 3].isascii())
    body = GREEDY | {"prompt": "the quick", "max_tokens": 400, "stop": ["never", stop]}
    _, answer = server.ask(COMPLETIONS, body | {"stream": stream})
    choices = [each["choices"][0] for each in (events(answer) if stream else [answer])]
    assert "".join(each["text"] for each in choices) == text[: text.index(stop)]
    assert [each["finish_reason"] for each in choices] == [None] * (len(choices) - 1) + ["stop"]


def test_settings_reach_the_sampler(server, reference):
    def first(**fields):
        answer = server.ask(COMPLETIONS, GREEDY | {"prompt": "the"} | fields)[1]
        choice = answer["choices"][0]
        return choice["text"], choice["finish_reason"], answer["usage"]["completion_tokens"]

    for narrow in {"top_k": 1}, {"top_p": 0}, {"min_p": 1}:
        assert first(temperature=1, **narrow)[0] == reference.completion("the")
    assert first(repetition_penalty=0.3)[0] == reference.completion("the", repetition_penalty=0.3)
    assert first(logit_bias={"0": 100}) == ("", "stop", 1)
    assert first(logit_bias={"0": 100}, min_tokens=4)[1:] == ("stop", 5)
    assert first(logit_bias={"0": 100}, ignore_eos=True) == ("", "length", 12)
    assert first(prompt=[5] * (CONTEXT - 2), ignore_eos=True)[1:] == ("length", 2)


@pytest.mark.parametrize("count", [0, 3])
def test_echo_scores_the_prompt(server, reference, count):
    prompt = 5 * TEXT  # more than one chunk
    ids = reference.tokenizer.encode(prompt)
    ids += reference.after(ids, count) if count else []
    settings = GREEDY | {"max_tokens": count, "echo": True, "logprobs": 2}
    (choice,) = server.client.completions.create(prompt=prompt, **settings).choices
    found, expected = choice.logprobs, reference.logprobs(ids)[:-1]
    assert choice.text == reference.text(ids)
    assert found.token_logprobs[0] is found.top_logprobs[0] is None
    own = expected[range(len(ids) - 1), ids[1:]]
    assert found.token_logprobs[1:] == pytest.approx(own.tolist(), abs=1e-4)
    best = [max(top.values()) for top in found.top_logprobs[1:]]
    assert best == pytest.approx(expected.max(-1).values.tolist(), abs=1e-4)
    assert any(token.startswith("bytes:\\x") for token in found.tokens)
    for token, offset in zip(found.tokens, found.text_offset[: len(ids) - count], strict=False):
        assert token.startswith("bytes:") or choice.text.startswith(token, offset)


def test_a_chats_logprobs_spell_its_text(server, reference):
    ids = reference.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    expected = reference.logprobs(ids + reference.after(ids))[len(ids) - 1 : -1].topk(3).values
    (choice,) = server.client.chat.completions.create(
        messages=HELLO, logprobs=True, top_logprobs=3, **GREEDY
    ).choices
    entries = choice.logprobs.content
    found = [top.logprob for each in entries for top in each.top_logprobs]
    assert found == pytest.approx(expected.flatten().tolist(), abs=1e-4)
    spelled = b"".join(bytes(each.bytes) for each in entries)
    assert spelled.decode(errors="replace") == choice.message.content


def test_tokens_of_sentencepiece_keep_their_space_and_their_byte():
    pieces = {"a": 0, "▁dog": 1, "<0xE2>": 2}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, [], byte_fallback=True))
    steps = tokenizers.decoders
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    assert list(map(TokenBytes(tokenizer).of, range(4))) == [b"a", b" dog", b"\xe2", b""]


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (COMPLETIONS, {"frequency_penalty": 0.5}, "frequency_penalty"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"use_beam_search": True}, "use_beam_search"),
        (COMPLETIONS, {"temperature": -1}, "temperature"),
        (COMPLETIONS, {"max_tokens": "many"}, "max_tokens"),
        (COMPLETIONS, {"max_tokens": 10**30}, "max_tokens"),
        (COMPLETIONS, {"n": 0}, "`n`"),
        (COMPLETIONS, {"n": 100, "prompt": ["a", "b"]}, "prompt"),
        (COMPLETIONS, {"stop": [""]}, "stop"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"logit_bias": {"288": 1}}, "logit_bias"),
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"prompt": ""}, "empty"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "mixes"),
        (COMPLETIONS, {"prompt": [[1], [288]], "stream": True}, "288"),
        (COMPLETIONS, {"prompt": [-1], "echo": True}, "-1"),
        (COMPLETIONS, {"prompt": [10**30]}, "out of range"),
        (COMPLETIONS, {"prompt": [1] * CONTEXT}, "512 tokens"),
        (COMPLETIONS, {"prompt": "x" * 10**6}, "characters"),
        (COMPLETIONS, {"prompt": "x" * 20_000}, "20000 tokens"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"echo": True}, "echo"),
        (CHAT, {"top_logprobs": 2}, "logprobs"),
        (CHAT, {"max_tokens": 2, "max_completion_tokens": 3}, "differ"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "tool_calls"),
        (EMBEDDINGS, {}, COMPLETIONS),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, path, fields, named):
    body = {"prompt": "the"} if path == COMPLETIONS else {"messages": HELLO}
    status, answer = server.ask(path, body | fields)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")
    assert named in answer["error"]["message"]


def test_fields_that_change_nothing_pass(server):
    body = GREEDY | {"messages": HELLO}
    inert = {"presence_penalty": 0.0, "tools": [], "user": "me", "stop": None, "audio": None}
    assert server.ask(CHAT, body | inert)[1]["choices"] == server.ask(CHAT, body)[1]["choices"]


def test_models_and_metrics(server):
    (model,) = server.client.models.list()
    assert (model.id, model.max_model_len) == ("out", CONTEXT)
    assert server.client.models.retrieve("out") == model
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other")

    def counts():
        names = "prompt_tokens_total", "generated_tokens_total", "time_to_first_token_seconds_count"
        return [*map(server.metric, names), server.metric("requests_total", path=COMPLETIONS)]

    before = counts()
    server.ask(COMPLETIONS, {"prompt": [1, 2, 3], "n": 2, "max_tokens": 5, "ignore_eos": True})
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [3, 10, 2, 1]
