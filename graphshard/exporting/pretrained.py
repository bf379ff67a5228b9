"""A Hugging Face model, loaded without running or unpickling anything, and its graph."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import onnx_ir as ir
import torch
import transformers

from graphshard.errors import InputError
from graphshard.exporting.call import ModuleCall
from graphshard.exporting.dynamic_rope import unbranch_dynamic_rope
from graphshard.exporting.fixed_sizes import fixed_by_code, one_size_only, with_sizes
from graphshard.exporting.kv_cache import cached_call, encode_once
from graphshard.exporting.pretrained_call import OWN_EXAMPLE, other_ways, plain_call
from graphshard.exporting.task_loss import loss_record
from graphshard.exporting.tasks import TASKS, PretrainedTask, find_task
from graphshard.graph import recorded_task

MAX_LABELS = 1_000_000
# What older checkpoints stored, and models now compute.
_OLD_BUFFER = re.compile(r"((attn|attention)\.(masked_)?bias|causal_mask|position_ids|inv_freq)$")
# Parts of a body that only some heads have.
_OPTIONAL_PART = re.compile(r"pooler|mask_token|masked_spec_embed")
_GENERATING_HEADS = "ForSeq2SeqLM", "ForSpeechSeq2Seq", "ForImageTextToText"


class Pretrained(NamedTuple):
    call: ModuleCall
    #: The names of the parameters that start at random.
    new: list[str]
    #: The names of the stored weights that the model does not have.
    unused: list[str]
    #: The metadata that says how the model trains.
    record: dict[str, str]

    def traced(self, trace: Callable[[ModuleCall], ir.Model]) -> ir.Model:
        # Its assertions on tensors cannot be exported.
        with mock.patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1"), _quietly():
            try:
                model = self._in_either_attention(trace)
            except InputError as error:
                if labels := fixed_by_code(self.call, error):
                    raise one_size_only(self.call, labels) from error
                if {"pixel_values", "input_ids"} <= self.call.inputs.keys():
                    raise InputError(f"{error}; {other_ways(self.call.module)}") from error
                raise
        encode_once(model)
        model.metadata_props.update(self.record)
        return model

    def _in_either_attention(self, trace: Callable[[ModuleCall], ir.Model]) -> ir.Model:
        module = self.call.module
        try:
            return trace(self.call)
        except InputError as error:
            if module.config._attn_implementation == "eager" or fixed_by_code(self.call, error):
                raise
        for part in module.modules():  # T5's stacks have configs of their own
            if isinstance(part, transformers.PreTrainedModel):
                part.set_attn_implementation("eager")
        return trace(self.call)


def load_pretrained(
    source: str,
    task_name: str | None,
    labels: int | None,
    kv_cache: bool,
    seed: int,
    sizes: Mapping[str, object],
) -> Pretrained:
    asked = None if task_name is None else find_task(task_name)
    if labels is not None and not 1 <= labels <= MAX_LABELS:
        raise InputError(f"--labels is {labels}: give a number from 1 to {MAX_LABELS}")
    with _loading(source):
        config = _config(source)
        task, model_class = _asked_class(config, asked) if asked else _saved_class(config, source)
        if labels is not None and not task.head.endswith("Classification"):
            raise InputError(f"--labels needs a classification --task, not {task.name}")
        seq2seq = config.is_encoder_decoder and task.head in _GENERATING_HEADS
        if kv_cache and task.head != "ForCausalLM" and not seq2seq:
            raise InputError(
                "--kv-cache needs --task text-generation, or an encoder-decoder that writes text, "
                f"not {task.name}"
            )
        _require_safetensors(source, config)
        model, report = _load(source, config, model_class, labels, seed)
        new, unused = _compare_weights(source, model, report, task, bool(asked), labels is not None)
        unbranch_dynamic_rope(model)
        only_text = (asked is not None or kv_cache) and task.head == "ForCausalLM"
        call, layers = with_sizes(plain_call(model, only_text), sizes), list(model.modules())
        record = {recorded_task.TASK: task.name} | loss_record(call)
        # BigBird takes other layers for a short text, and the graph would have them for all.
        if layers != list(model.modules()) and 1 in call.dims.get("input_ids", {}):
            raise one_size_only(call, ["sequence"])
        return Pretrained(cached_call(call) if kv_cache else call, new, unused, record)


def _config(source: str) -> Any:
    entries, _ = transformers.PretrainedConfig.get_config_dict(source)
    if "auto_map" in entries and entries.get("model_type") not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{source} comes with code of its own, which is never run: "
            "load it yourself, and call graphshard.export with the module"
        )
    return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)


def _classes(config: Any, task: PretrainedTask) -> tuple[Any, ...]:
    auto = getattr(transformers, f"AutoModel{task.head}")
    found = auto._model_mapping.get(type(config), ())
    return tuple(found) if isinstance(found, tuple | list) else (found,)


def _tasks_of(config: Any) -> str:
    return ", ".join(task.name for task in TASKS if _classes(config, task)) or "none"


def _asked_class(config: Any, task: PretrainedTask) -> tuple[PretrainedTask, Any]:
    if task.head == "ForCausalLM" and not config.is_encoder_decoder and not _classes(config, task):
        for other in TASKS:  # one that also reads images or sound runs on text alone
            if other.head in _GENERATING_HEADS and _classes(config, other):
                return task, _classes(config, other)[0]
    if not _classes(config, task):
        raise InputError(
            f"a {config.model_type} model has no {task.name} head: it has {_tasks_of(config)}"
        )
    return task, getattr(transformers, f"AutoModel{task.head}")


def _saved_class(config: Any, source: str) -> tuple[PretrainedTask, Any]:
    """The class that the checkpoint was saved from. One that no task has is a task of its own."""
    if not config.architectures:
        return _asked_class(config, TASKS[-1])
    name = str(config.architectures[0])
    found = getattr(transformers, name, None) if name.isidentifier() else None
    if not isinstance(found, type) or not issubclass(found, transformers.PreTrainedModel):
        raise InputError(
            f"{source} was saved from a {name}, which transformers does not have: choose a --task "
            f"({_tasks_of(config)}), or {OWN_EXAMPLE}"
        )
    tasks = (task for task in TASKS if found in _classes(config, task))
    return next(tasks, PretrainedTask(name, name, "")), found


def _require_safetensors(source: str, config: Any) -> None:
    """`use_safetensors` is not enough: it follows a config or an index to a file of any kind, and
    sends the user's token to a web service to have a pickle converted."""
    utils = transformers.utils
    named = getattr(config, "transformers_weights", None)
    for name in [named] if named else [utils.SAFE_WEIGHTS_NAME, utils.SAFE_WEIGHTS_INDEX_NAME]:
        if path := utils.cached_file(source, name, _raise_exceptions_for_missing_entries=False):
            is_index = name.endswith(".json")
            files = (
                json.loads(Path(path).read_bytes())["weight_map"].values() if is_index else [name]
            )
            if all(file.endswith(".safetensors") for file in files):
                return
            break
    raise InputError(f"the weights of {source} are not in safetensors files: no pickle is loaded")


def _load(
    source: str, config: Any, model_class: Any, labels: int | None, seed: int
) -> tuple[Any, dict[str, Any]]:
    if labels is not None and labels != config.num_labels:
        config.num_labels = labels
        config.problem_type = _problem_type(getattr(config, "problem_type", None), labels)
    classifies = model_class.__name__.endswith("ForSequenceClassification")
    if classifies and getattr(config, "pad_token_id", 0) is None:
        config.pad_token_id = config.eos_token_id  # a decoder classifies its last real token
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model, report = model_class.from_pretrained(
            source,
            config=config,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    for part in model.modules():  # torch cannot export a grouped product
        if (
            isinstance(part, transformers.PreTrainedModel)
            and part._can_set_experts_implementation()
        ):
            part.set_experts_implementation("batched_mm")
    return model, report


def _problem_type(saved: str | None, labels: int) -> str | None:
    """A new head keeps the old one's kind of problem, unless that went with its size."""
    return saved if saved == "multi_label_classification" and labels > 1 else None


def _compare_weights(
    source: str,
    model: Any,
    report: dict[str, Any],
    task: PretrainedTask,
    asked: bool,
    resized: bool,
) -> tuple[list[str], list[str]]:
    """The new and the unused. Only a head that is `asked` for or `resized` may start at random."""
    kind = type(model).__name__
    body = "" if model.base_model is model else f"{model.base_model_prefix}."
    misfits = sorted(name for name, *_ in report["mismatched_keys"])
    if wrong := [name for name in misfits if not resized or name.startswith(body)]:
        raise InputError(f"{wrong[0]} in {source} does not have the shape that its config gives")
    missing = sorted(report["missing_keys"])
    if {*missing, *misfits} >= dict(model.named_parameters()).keys():
        raise InputError(f"{source} holds no weight of a {kind}")
    unused = sorted(name for name in report["unexpected_keys"] if not _OLD_BUFFER.search(name))

    def in_any_layer(name: str) -> str:
        return re.sub(r"\d+", "", name.removeprefix(f"{model.base_model_prefix}."))

    layers = {in_any_layer(name) for name in model.state_dict() if re.search(r"\.\d+\.", name)}
    if lost := [n for n in missing if n.startswith(body) and not _OPTIONAL_PART.search(n)]:
        raise InputError(f"{source} lacks {lost[0]}, which a {kind} of its config has")
    if extra := [name for name in unused if in_any_layer(name) in layers]:
        raise InputError(f"{source} has {extra[0]}, a layer more than its config gives")
    if not asked and missing:
        named = task in TASKS and model.config.architectures
        flag = task.name if named else f"({_tasks_of(model.config)})"
        raise InputError(
            f"a {kind} from {source} would start {missing[0]} at random: to ask for that, give "
            f"--task {flag}; or {OWN_EXAMPLE}"
        )
    return sorted({*missing, *misfits}), unused


@contextmanager
def _loading(source: str) -> Iterator[None]:
    """transformers raises errors of every class for a model that it cannot read."""
    if Path(source).is_file():
        raise InputError(f"{source} is a file: give the folder that holds config.json")
    if Path(source).is_dir() and not Path(source, "config.json").exists():
        raise InputError(f"{source} has no config.json: give a folder from `save_pretrained`")
    try:
        with _quietly():
            yield
    except InputError:
        raise
    except Exception as error:
        cause = str(error).strip().split("\n")[0]
        raise InputError(f"cannot load {source}: {cause}") from error


@contextmanager
def _quietly() -> Iterator[None]:
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
