"""BERT under PyTorch's tensor parallelism, with a thread in each process."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from models.exported import BERT
from tools.bench.row import Feed, Run

PLAN = {
    "attention.self.query": ColwiseParallel(),
    "attention.self.key": ColwiseParallel(),
    "attention.self.value": ColwiseParallel(),
    "attention.output.dense": RowwiseParallel(),
    "intermediate.dense": ColwiseParallel(),
    "output.dense": RowwiseParallel(),
}


@contextmanager
def process_group() -> Iterator[None]:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.distributed.init_process_group("gloo")
    yield
    torch.distributed.destroy_process_group()


@contextmanager
def bert(feed: Feed) -> Iterator[Run]:
    with process_group():
        mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
        model = transformers.AutoModel.from_pretrained(
            BERT,
            dtype=torch.float32,
            add_pooling_layer=False,  # as in the export
        )
        for layer in model.encoder.layer:
            parallelize_module(layer, mesh, PLAN)
        inputs = {name: torch.from_numpy(array) for name, array in feed.items()}
        with torch.no_grad():  # under inference_mode, DTensor is several times slower
            yield lambda: [model(**inputs).last_hidden_state]
