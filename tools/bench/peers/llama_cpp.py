"""llama.cpp's server from conda-forge, on the same Llama weights in Q4_0."""

import json
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

from tools.bench.peers.prompts import prompts
from tools.bench.row import BenchError, Run

_LOADING_SECONDS = 120


def install(folder: Path) -> None:
    package = ["-c", "conda-forge", "llama.cpp=*=cpu*"]
    subprocess.run(["micromamba", "create", "-y", "-q", "-p", folder / "env", *package], check=True)


def convert(pretrained: Path, folder: Path) -> None:
    """Matrices get blocks of 32 weights of 4 bits, as in onnxruntime-genai's int4."""
    import gguf
    from safetensors.torch import load_file

    config = json.loads((pretrained / "config.json").read_text())
    bpe = json.loads((pretrained / "tokenizer.json").read_text())["model"]
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in bpe["merges"]])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in load_file(pretrained / "model.safetensors").items():
        array = tensor.float().numpy()
        if "q_proj" in name or "k_proj" in name:  # it rotates neighbours, and transformers halves
            array = (
                array.reshape(-1, 2, half_head, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
            )
        kind = gguf.GGMLQuantizationType["Q4_0" if array.ndim == 2 else "F32"]
        stored = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(stored, gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def decode(installed: Path, converted: Path, prompt: list[int], count: int) -> Iterator[Run]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    program, model = installed / "env" / "bin" / "llama-server", converted / "model.gguf"
    flags = f"--host 127.0.0.1 --port {port} --threads 2 --ctx-size 1024 --parallel 1 --cache-ram 0"
    opener, fresh = build_opener(ProxyHandler({})), prompts(prompt)

    def run() -> list[Any]:
        request = {"prompt": next(fresh), "n_predict": count, "temperature": 0, "top_k": 1}
        request |= {"ignore_eos": True, "return_tokens": True, "cache_prompt": False}
        body = json.dumps(request).encode()
        with opener.open(f"http://127.0.0.1:{port}/completion", body) as answer:
            return [json.load(answer)["tokens"]]

    command = [str(program), "--model", str(model), "--log-disable", *flags.split()]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + _LOADING_SECONDS
            while server.poll() is None and time.monotonic() < deadline:
                with suppress(OSError), opener.open(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.1)
            else:
                raise BenchError("llama-server has not started")
            yield run
        finally:
            server.terminate()
