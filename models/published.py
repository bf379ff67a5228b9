"""MiniLM as it is published, and as onnxruntime's transformer optimizer fuses it."""

import shutil
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download

from models.feeds import MakeFeed, text

MINILM = "Xenova/all-MiniLM-L6-v2"


def minilm(path: Path, file: str = "onnx/model.onnx") -> MakeFeed:
    shutil.copyfile(hf_hub_download(MINILM, file), path)
    return text(MINILM, token_types=True)


def minilm_fused(path: Path, half: bool = False) -> MakeFeed:
    from onnxruntime.transformers.optimizer import optimize_model

    source = hf_hub_download(MINILM, "onnx/model.onnx")
    model = optimize_model(source, model_type="bert", num_heads=12, hidden_size=384, opt_level=0)
    if half:
        model.convert_float_to_float16(keep_io_types=True)
    model.save_model_to_file(str(path))
    return text(MINILM, token_types=True)


minilm_int8 = partial(minilm, file="onnx/model_quantized.onnx")
minilm_fused_fp16 = partial(minilm_fused, half=True)
