"""A Hugging Face model, loaded without running or unpickling anything, and a call of it."""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from graphshard.errors import InputError
from graphshard.exporting.call import Call, Tensors, named_tensors, usual_dims
from graphshard.exporting.dynamic_rope import unbranch_dynamic_rope
from graphshard.exporting.tasks import TASKS, Task, find_task

MAX_LABELS = 1_000_000
PAST, PRESENT = "past_key_values", "present"
# The example's sizes differ from each other and from 1, so that the trace keeps them apart.
_BATCH, _TOKENS, _EARLIER = 2, 3, 5


def load_pretrained(
    source: str, task_name: str | None, labels: int | None, kv_cache: bool, seed: int
) -> tuple[Call, list[str]]:
    """The call to trace, and the names of the parameters that start at random."""
    task = None if task_name is None else find_task(task_name)
    if labels is not None and not 1 <= labels <= MAX_LABELS:
        raise InputError(f"--labels is {labels}: give a number from 1 to {MAX_LABELS}")
    with _loading(source):
        config = _config(source)
        task = task or _own_task(config)
        if labels is not None and not task.head.endswith("Classification"):
            raise InputError(f"--labels needs a classification --task, not {task.name}")
        if kv_cache and task.head != "ForCausalLM":
            raise InputError(f"--kv-cache needs --task text-generation, not {task.name}")
        _require_safetensors(source, config)
        model, new = _load(source, config, task, labels, seed)
    unbranch_dynamic_rope(model)
    return _cached_call(model) if kv_cache else _plain_call(model), new


def _config(source: str) -> Any:
    entries, _ = transformers.PretrainedConfig.get_config_dict(source)
    if "auto_map" in entries and entries.get("model_type") not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{source} comes with code of its own, which is never run: "
            "load it yourself, and call graphshard.export with the module"
        )
    return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)


def _auto(task: Task) -> Any:
    return getattr(transformers, f"AutoModel{task.head}")


def _own_task(config: Any) -> Task:
    """The task of the class that the checkpoint was saved from."""
    for task in TASKS:
        model_class = _auto(task)._model_mapping.get(type(config), None)
        if getattr(model_class, "__name__", None) in (config.architectures or ()):
            return task
    return TASKS[-1]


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
    source: str, config: Any, task: Task, labels: int | None, seed: int
) -> tuple[Any, list[str]]:
    if type(config) not in _auto(task)._model_mapping:
        fits = ", ".join(t.name for t in TASKS if type(config) in _auto(t)._model_mapping)
        raise InputError(f"a {config.model_type} model has no {task.name} head: it has {fits}")
    if labels is not None:
        config.num_labels = labels
    if task.head == "ForSequenceClassification" and getattr(config, "pad_token_id", 0) is None:
        config.pad_token_id = config.eos_token_id  # a decoder classifies its last real token
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model, report = _auto(task).from_pretrained(
            source,
            config=config,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    misfits = sorted(name for name, *_ in report["mismatched_keys"])
    body = f"{model.base_model_prefix}."
    if wrong := [name for name in misfits if labels is None or name.startswith(body)]:
        raise InputError(f"{wrong[0]} in {source} does not have the shape that its config gives")
    new = sorted({*report["missing_keys"], *misfits})
    if set(new) >= dict(model.named_parameters()).keys():
        raise InputError(f"{source} holds no weight of a {type(model).__name__}")
    return model, new


@contextmanager
def _loading(source: str) -> Iterator[None]:
    """transformers raises errors of every class for a model that it cannot read."""
    if Path(source).is_file():
        raise InputError(f"{source} is a file: give the folder that holds config.json")
    if Path(source).is_dir() and not Path(source, "config.json").exists():
        raise InputError(f"{source} has no config.json: give a folder from `save_pretrained`")
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = str(error).strip().split("\n")[0]
        raise InputError(f"cannot load {source}: {cause}") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _ids(length: int) -> torch.Tensor:
    return torch.ones(_BATCH, length, dtype=torch.int64)


def _takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def _main_inputs(model: Any) -> Tensors:
    config = model.config
    match model.main_input_name:
        case "input_ids":
            names = ["input_ids", "attention_mask"]
            names += ["token_type_ids"] if getattr(config, "type_vocab_size", 0) > 1 else []
            return {name: _ids(_TOKENS) for name in names if _takes(model, name)}
        case "pixel_values":
            size = getattr(config, "image_size", 224)
            sides = [size, size] if isinstance(size, int) else size
            return {"pixel_values": torch.zeros(_BATCH, config.num_channels, *sides)}
        case "input_features" if hasattr(config, "max_source_positions"):
            frames = 2 * config.max_source_positions
            return {"input_features": torch.zeros(_BATCH, config.num_mel_bins, frames)}
    raise InputError(
        f"no example is known for the input {model.main_input_name!r}: "
        "call graphshard.export with the module and example inputs"
    )


def _plain_call(model: Any) -> Call:
    inputs = _main_inputs(model)
    dims = usual_dims(inputs)
    if "pixel_values" in inputs and not hasattr(model.config, "image_size"):
        dims["pixel_values"] |= {2: "height", 3: "width"}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = _ids(_EARLIER)
        dims["decoder_input_ids"] = {0: "batch", 1: "decoder_sequence"}
    fixed = {"return_dict": True} | ({"use_cache": False} if _takes(model, "use_cache") else {})
    return Call(model, lambda tensors: named_tensors(model(**tensors, **fixed)), inputs, dims)


def _cached_call(model: Any) -> Call:
    def step(tensors: Tensors) -> Tensors:
        # Without the config, layers with a sliding window keep every token, and only mask.
        cache = transformers.DynamicCache()
        past = [tensor for name, tensor in tensors.items() if name.startswith(PAST)]
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        rest = {name: tensor for name, tensor in tensors.items() if not name.startswith(PAST)}
        rest["cache" if _takes(model, "cache") else PAST] = cache
        logits = model(**rest, use_cache=True, return_dict=True).logits
        layers = [{"key": layer.keys, "value": layer.values} for layer in cache.layers]
        return named_tensors({"logits": logits, PRESENT: layers})

    with _loading(model.name_or_path), torch.no_grad():
        first = step({"input_ids": _ids(_EARLIER)})
    past = {name.replace(PRESENT, PAST): t for name, t in first.items() if name != "logits"}
    if not past:
        raise InputError(f"a {model.config.model_type} model has no KV cache: drop --kv-cache")
    inputs = {"input_ids": _ids(_TOKENS), "attention_mask": _ids(_EARLIER + _TOKENS)}
    if _takes(model, "position_ids"):
        inputs["position_ids"] = torch.arange(_EARLIER, _EARLIER + _TOKENS).repeat(_BATCH, 1)
    dims = usual_dims(inputs) | {name: {0: "batch", 2: "past"} for name in past}
    dims["attention_mask"][1] = "total"
    return Call(model, step, inputs | past, dims)
