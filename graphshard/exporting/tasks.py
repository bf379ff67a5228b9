"""The heads that a Hugging Face model can be exported with."""

from typing import NamedTuple

from graphshard.errors import InputError


class Task(NamedTuple):
    """`name` is that of the Hugging Face pipeline, and `head` ends the name of its Auto class."""

    name: str
    alias: str
    head: str


# A class that several tasks have counts as the first's.
TASKS = (
    Task("image-text-to-text", "vision-language", "ForImageTextToText"),
    Task("text-generation", "causal-lm", "ForCausalLM"),
    Task("text2text-generation", "seq2seq-lm", "ForSeq2SeqLM"),
    Task("fill-mask", "masked-lm", "ForMaskedLM"),
    Task("text-classification", "sequence-classification", "ForSequenceClassification"),
    Task("token-classification", "ner", "ForTokenClassification"),
    Task("question-answering", "qa", "ForQuestionAnswering"),
    Task("multiple-choice", "choice", "ForMultipleChoice"),
    Task("image-classification", "image", "ForImageClassification"),
    Task("object-detection", "detection", "ForObjectDetection"),
    Task("audio-classification", "audio", "ForAudioClassification"),
    Task("speech-ctc", "ctc", "ForCTC"),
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
