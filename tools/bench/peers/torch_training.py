"""Training under PyTorch's data parallelism. A run is a step, and gives all losses so far."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnxruntime as ort
import peft
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from models.feeds import GPT2, SMOLLM
from tools.bench.peers.dtensor import process_group
from tools.bench.row import Feed, Run

# The export has no dropout, and with it no two contenders would have the same losses.
AS_EXPORTED = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "use_cache": False}


@contextmanager
def ddp(batches: list[Feed], adamw: dict[str, Any]) -> Iterator[Run]:
    with process_group():
        yield _stepper(_replicated(_load()), batches, adamw)


@contextmanager
def lora(
    batches: list[Feed], adamw: dict[str, Any], settings: dict[str, int], start: Path
) -> Iterator[Run]:
    """SmolLM2 with peft's adapters, whose starting values are those in `start`."""
    causal = transformers.AutoModelForCausalLM
    base = causal.from_pretrained(SMOLLM, dtype=torch.float32, use_cache=False)
    config = peft.LoraConfig(
        r=settings["lora"], lora_alpha=settings["lora_alpha"], target_modules="all-linear"
    )
    model, adapter = peft.get_peft_model(base, config), ort.AdapterFormat.read_adapter(str(start))
    state = {
        f"base_model.model.{name.removeprefix('m.')}": torch.tensor(value.numpy().T)
        for name, value in adapter.get_parameters().items()
    }
    assert state.keys() == peft.get_peft_model_state_dict(model).keys()
    peft.set_peft_model_state_dict(model, state)
    with process_group():
        yield _stepper(_replicated(model.train()), batches, adamw)


@contextmanager
def fsdp(batches: list[Feed], adamw: dict[str, Any]) -> Iterator[Run]:
    with process_group():
        model, mesh = _load(), init_device_mesh("cpu", (torch.distributed.get_world_size(),))
        for module in (*model.transformer.h, model):
            fully_shard(module, mesh=mesh)
        yield _stepper(model, batches, adamw)


def _replicated(model: Any) -> Any:
    return DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)


def _load() -> Any:
    causal = transformers.AutoModelForCausalLM
    return causal.from_pretrained(GPT2, dtype=torch.float32, **AS_EXPORTED).train()


def _stepper(model: Any, batches: list[Feed], adamw: dict[str, Any]) -> Run:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True, **adamw)
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    losses, coming = [], itertools.cycle(batches)

    def step() -> list[list[float]]:
        own = {name: torch.from_numpy(x).chunk(size)[rank] for name, x in next(coming).items()}
        loss = model(**own).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.distributed.all_reduce(total := loss.detach())
        losses.append(total.item() / size)
        return [losses]

    return step
