"""A call of a Hugging Face model with an example of each of its inputs."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from graphshard.errors import InputError
from graphshard.exporting.call import ModuleCall, Tensors, named_tensors, usual_dims
from graphshard.graph.recorded_task import DECODER_INPUT

OWN_EXAMPLE = "load it yourself, and call graphshard.export with the module and example inputs"
# The example's sizes differ from each other and from 1, so that the trace keeps them apart.
BATCH, TOKENS, EARLIER, _IMAGES, _CHOICES, _SAMPLES = 2, 3, 5, 7, 4, 8000
_SIDE, _FRAMES = 224, 88
_KNOWN = {"input_ids", "bbox", "pixel_values", "pixel_mask", "input_features", "input_values"}
# What configs call the length of one frame of `input_features`.
_FRAME = "input_feat_per_channel", "feature_projection_input_dim", "num_mel_bins"
# Arguments that a model can do without: labels, caches, other forms of an input that is given,
# and what it derives from those or uses only in pretraining.
_OPTIONAL = re.compile(
    r".*(labels?|_positions|inputs_embeds|position_ids|attention_mask|token_type_ids|head_mask)"
    r"|(mm_)?encoder_(outputs|hidden_states)|past_key_values|cache.*|state|mems|logits_to_keep"
    r"|bool_masked_pos|mask_time_indices|sampled_negative_indices|image_sizes|(question_)?lengths"
    r"|is_impossible|cls_index|(p|perm|input)_mask|target_mapping|langs|task_type_ids"
    r"|decoder_input_ids"
)


def takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def other_ways(model: Any) -> str:
    """What to try for a model that does not export with all its inputs."""
    writes = model.can_generate() and not model.config.is_encoder_decoder
    pixels = inspect.signature(model.forward).parameters.get("pixel_values")
    needs_images = pixels is not None and pixels.default is pixels.empty
    has_more = model.config.get_text_config() is not model.config and not needs_images
    text = "give --task text-generation for its text alone, or " if writes and has_more else ""
    return text + OWN_EXAMPLE


@contextmanager
def running(model: Any) -> Iterator[None]:
    """Around a call of the model's own code, which raises errors of any class."""
    try:
        yield
    except Exception as error:
        cause = str(error).strip().split("\n")[0]
        raise InputError(
            f"a {type(model).__name__} does not run on the usual inputs ({cause}): "
            f"{other_ways(model)}"
        ) from error


def plain_call(model: Any, only_text: bool) -> ModuleCall:
    """Refuses a model that has an input without an example, unless `only_text` is asked for."""
    arguments = inspect.signature(model.forward).parameters.items()
    tensors = (name for name, argument in arguments if "Tensor" in str(argument.annotation))
    needed = [] if only_text else [name for name in tensors if not _OPTIONAL.fullmatch(name)]
    inputs, dims = _examples(model, only_text) if _KNOWN.issuperset(needed) else ({}, {})
    if not inputs or needed - inputs.keys():
        lost = sorted(needed, key=lambda name: (name in inputs, name in _KNOWN))
        raise InputError(
            f"no example is known for the input {[*lost, model.main_input_name][0]!r} of a "
            f"{type(model).__name__}: {other_ways(model)}"
        )
    fixed = {"return_dict": True} | ({"use_cache": False} if takes(model, "use_cache") else {})
    # Llava and its kin make a list of the images, which would fix their number.
    joins = "pixel_values" in inputs and model.config.model_type in ("llava", "vipllava")

    def run(tensors: Tensors) -> Tensors:
        with _images_joined(model) if joins else nullcontext():
            results = named_tensors(model(**tensors, **fixed))
        return dict(sorted(results.items(), key=lambda result: result[0].endswith("loss")))

    return ModuleCall(model, run, inputs, dims)


def _examples(model: Any, only_text: bool) -> tuple[Tensors, dict[str, dict[int, str]]]:
    config, generator = model.config, torch.Generator().manual_seed(0)
    media: Tensors = {}
    dims: dict[str, dict[int, str]] = {}
    if takes(model, "pixel_values") and not only_text:
        vision = _part(config, "vision_config", "encoder")
        size = getattr(vision, "image_size", None)
        sides = [size or _SIDE] * 2 if isinstance(size, int | None) else list(size)
        frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
        # A model that compares texts with images takes any number of each.
        apart = hasattr(model, "get_text_features") and hasattr(model, "get_image_features")
        shape = _IMAGES if apart else BATCH, *frames, getattr(vision, "num_channels", 3), *sides
        media["pixel_values"] = torch.rand(shape, generator=generator)
        rows = "images" if apart or _image_token(model) is not None else "batch"
        dims["pixel_values"] = {0: rows} | ({} if size else {2: "height", 3: "width"})
        if takes(model, "pixel_mask"):
            media["pixel_mask"] = torch.ones(shape[0], *sides, dtype=torch.int64)
            dims["pixel_mask"] = {0: rows} | ({} if size else {1: "height", 2: "width"})
    sound = _part(config, "encoder_config", "encoder")
    widths = [getattr(sound, name) for name in _FRAME if hasattr(sound, name)]
    if takes(model, "input_features") and widths and not only_text:
        if hasattr(sound, "num_mel_bins") and hasattr(sound, "max_source_positions"):
            shape = BATCH, sound.num_mel_bins, 2 * sound.max_source_positions  # as in Whisper
        else:
            shape, media["attention_mask"] = (BATCH, _FRAMES, widths[0]), ones(_FRAMES)
            dims |= {x: {0: "batch", 1: "frames"} for x in ("input_features", "attention_mask")}
        media["input_features"] = torch.rand(shape, generator=generator)
    if takes(model, "input_values") and hasattr(sound, "conv_stride"):
        media["input_values"] = torch.rand(BATCH, _SAMPLES, generator=generator)
        media["attention_mask"] = ones(_SAMPLES)
        dims |= {name: {0: "batch", 1: "samples"} for name in ("input_values", "attention_mask")}
    inputs = (_text(model, media) if takes(model, "input_ids") else {}) | media
    dims = usual_dims(inputs) | {name: {0: "batch"} for name in media} | dims
    if "bbox" in inputs:
        dims["bbox"][1] = "sequence"
    if type(model).__name__.endswith("ForMultipleChoice"):
        inputs = {name: torch.stack([tensor] * _CHOICES, 1) for name, tensor in inputs.items()}
        dims = {name: {0: "batch", 1: "choices", 2: "sequence"} for name in inputs}
    # A classifier's decoder reads the encoder's tokens.
    classifies = type(model).__name__.endswith(("Classification", "QuestionAnswering"))
    if config.is_encoder_decoder and takes(model, DECODER_INPUT) and not classifies:
        inputs[DECODER_INPUT] = ones(EARLIER)
        dims[DECODER_INPUT] = {0: "batch", 1: "decoder_sequence"}
    return inputs, dims


def _text(model: Any, media: Tensors) -> Tensors:
    config, ids = _part(model.config, "text_config"), ones(TOKENS)
    end = getattr(config, "eos_token_id", None)
    if isinstance(end, int) and end < getattr(config, "vocab_size", 0):
        ids[:, -1] = end  # some classifiers read the text's end
    types = torch.zeros_like(ids) if getattr(config, "type_vocab_size", 0) > 1 else None
    if "pixel_values" in media and (token := _image_token(model)) is not None:
        owner = model if hasattr(model, "get_image_features") else model.base_model
        with torch.no_grad(), running(model):
            features = owner.get_image_features(media["pixel_values"][:1]).pooler_output[0]
        ids = torch.cat([token * ones(features.numel() // features.shape[-1]), ids], 1)
        types = (ids == token).long()
    if kinds := getattr(config, "type_vocab_sizes", None):
        raise InputError(f"its tokens have {len(kinds)} kinds of types: {OWN_EXAMPLE}")
    found = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "token_type_ids": types,
        "bbox": torch.zeros(*ids.shape, 4, dtype=torch.int64),
    }
    return {name: x for name, x in found.items() if x is not None and takes(model, name)}


def _image_token(model: Any) -> int | None:
    """The id that holds an image's place in the text."""
    return getattr(model.config, "image_token_id", None) if takes(model, "input_ids") else None


def _part(config: Any, *names: str) -> Any:
    return next(filter(None, (getattr(config, name, None) for name in names)), config)


def ones(length: int) -> torch.Tensor:
    return torch.ones(BATCH, length, dtype=torch.int64)


@contextmanager
def _images_joined(model: Any) -> Iterator[None]:
    """The features of all images pass as those of one. They are concatenated anyway."""
    projector = model.base_model.multi_modal_projector
    with projector.register_forward_hook(lambda _, __, features: features.flatten(0, 1)[None]):
        yield
