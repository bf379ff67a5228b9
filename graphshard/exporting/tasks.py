"""The heads that a Hugging Face model can be exported with."""

from typing import NamedTuple

from graphshard.errors import InputError


class Task(NamedTuple):
    """`name` is that of the Hugging Face pipeline, and `head` ends the name of its Auto class."""

    name: str
    alias: str
    head: str


TASKS = (
    Task("text-generation", "causal-lm", "ForCausalLM"),
    Task("fill-mask", "masked-lm", "ForMaskedLM"),
    Task("text2text-generation", "seq2seq-lm", "ForSeq2SeqLM"),
    Task("text-classification", "sequence-classification", "ForSequenceClassification"),
    Task("token-classification", "ner", "ForTokenClassification"),
    Task("question-answering", "qa", "ForQuestionAnswering"),
    Task("image-classification", "image", "ForImageClassification"),
    Task("automatic-speech-recognition", "speech-seq2seq", "ForSpeechSeq2Seq"),
    Task("feature-extraction", "base", ""),
)


def find_task(name: str) -> Task:
    """
    >>> find_task("Causal_LM").name
    'text-generation'
    """
    for task in TASKS:
        if name.strip().lower().replace("_", "-") in (task.name, task.alias):
            return task
    raise InputError(f"unknown task {name!r}: choose from {', '.join(t.name for t in TASKS)}")
