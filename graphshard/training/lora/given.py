"""`--lora-from`: starting values for the adapters, from peft or from an earlier run."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from graphshard.errors import InputError
from graphshard.format.files import PathLike
from graphshard.runtime.arrays import read_arrays
from graphshard.runtime.values import Array
from graphshard.training.lora.branch import SUFFIXES

_PEFT_WRAPPING = re.compile(r"^base_model\.model\.|(?<=\.lora_[AB])\.default(?=\.weight$)")


def start_file(source: PathLike) -> Path:
    path = Path(source)
    return path / "adapter_model.safetensors" if path.is_dir() else path


def read_starts(
    path: Path, factors: Mapping[str, Array], head: Mapping[str, Array], scale: float
) -> dict[str, Array]:
    """Values for all `factors`, whose product is multiplied by `scale`, and for any of `head`."""
    stored, is_own = read_arrays(path), path.suffix.lower() == ".onnx_adapter"
    found = {_PEFT_WRAPPING.sub("", name): a if is_own else a.T for name, a in stored.items()}
    like = {**factors, **{name: head[name] for name in head if name in found}}
    if stray := found.keys() - like.keys():
        raise InputError(
            f"{path} has {min(stray)!r}, which is none of this run's adapters, such as "
            f"{min(factors)!r}: give the --lora-on and any --head that it was made with"
        )
    if missing := like.keys() - found.keys():
        raise InputError(f"{path} lacks {min(missing)!r}: choose its layers with --lora-on")
    rank = len(next(b for name, b in like.items() if name.endswith(SUFFIXES[1])))
    ratio = (1 if is_own else _peft_scale(path, rank) or scale) / scale
    for name, start in like.items():
        if found[name].shape != start.shape:
            had, wanted = (list(a.shape if is_own else a.T.shape) for a in (found[name], start))
            raise InputError(
                f"{name!r} has shape {had} in {path}, but must have {wanted}: give its rank as "
                "--lora, and the model and any --head that it was made for"
            )
        wide = found[name].astype(np.float64) * (ratio if name.endswith(SUFFIXES[1]) else 1)
        found[name] = np.ascontiguousarray(wide, start.dtype)
        if not np.isfinite(found[name]).all():
            raise InputError(f"{name!r} in {path} is not finite")
    return found


def _peft_scale(path: Path, rank: int) -> float | None:
    """That of the adapter_config.json beside the file, if there is one."""
    if not (file := path.with_name("adapter_config.json")).exists():
        return None
    try:
        config = json.loads(file.read_bytes())
        if config.get("alpha_pattern"):
            raise ValueError("its alpha_pattern gives layers different scales")
        return float(config["lora_alpha"] / (rank**0.5 if config.get("use_rslora") else rank))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"cannot take lora_alpha from {file}: {error}") from None
