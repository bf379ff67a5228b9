"""distilgpt2 under PyTorch's data parallelism. A run is a step, and gives all losses so far."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from models.feeds import GPT2
from tools.bench.peers.dtensor import process_group
from tools.bench.row import Feed, Run

# The export has no dropout, and with it no two contenders would have the same losses.
AS_EXPORTED = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "use_cache": False}


@contextmanager
def ddp(batches: list[Feed], adamw: dict[str, Any]) -> Iterator[Run]:
    with process_group():
        model = DistributedDataParallel(_load(), gradient_as_bucket_view=True, static_graph=True)
        yield _stepper(model, batches, adamw)


@contextmanager
def fsdp(batches: list[Feed], adamw: dict[str, Any]) -> Iterator[Run]:
    with process_group():
        model, mesh = _load(), init_device_mesh("cpu", (torch.distributed.get_world_size(),))
        for module in (*model.transformer.h, model):
            fully_shard(module, mesh=mesh)
        yield _stepper(model, batches, adamw)


def _load() -> Any:
    causal = transformers.AutoModelForCausalLM
    return causal.from_pretrained(GPT2, dtype=torch.float32, **AS_EXPORTED).train()


def _stepper(model: Any, batches: list[Feed], adamw: dict[str, Any]) -> Run:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **adamw)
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
