"""The heads that a Hugging Face model can be exported with."""

from typing import NamedTuple

from graphshard.errors import InputError


class PretrainedTask(NamedTuple):
    """`name` is that of the Hugging Face pipeline, and `head` ends the name of its Auto class."""

    name: str
    alias: str
    head: str


# A class that several tasks have counts as the first's.
TASKS = (
    PretrainedTask("image-text-to-text", "vision-language", "ForImageTextToText"),
    PretrainedTask("text-generation", "causal-lm", "ForCausalLM"),
    PretrainedTask("text2text-generation", "seq2seq-lm", "ForSeq2SeqLM"),
    PretrainedTask("fill-mask", "masked-lm", "ForMaskedLM"),
    PretrainedTask("text-classification", "sequence-classification", "ForSequenceClassification"),
    PretrainedTask("token-classification", "ner", "ForTokenClassification"),
    PretrainedTask("question-answering", "qa", "ForQuestionAnswering"),
    PretrainedTask("multiple-choice", "choice", "ForMultipleChoice"),
    PretrainedTask("image-classification", "image", "ForImageClassification"),
    PretrainedTask("object-detection", "detection", "ForObjectDetection"),
    PretrainedTask("audio-classification", "audio", "ForAudioClassification"),
    PretrainedTask("speech-ctc", "ctc", "ForCTC"),
    PretrainedTask("automatic-speech-recognition", "speech-seq2seq", "ForSpeechSeq2Seq"),
    PretrainedTask("feature-extraction", "base", ""),
)


def find_task(name: str) -> PretrainedTask:
    """
    >>> find_task("Causal_LM").name
    'text-generation'
    """
    for task in TASKS:
        if name.strip().lower().replace("_", "-") in (task.name, task.alias):
            return task
    raise InputError(f"unknown task {name!r}: choose from {', '.join(t.name for t in TASKS)}")
