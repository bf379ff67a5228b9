"""What a job has become, in the form in which it is saved."""

import onnx

from graphshard.format.manifest import Manifest, Weight
from graphshard.passes.context import Job
from graphshard.passes.pipeline import snapshot, stored_weights


def finish(job: Job) -> tuple[onnx.ModelProto, Manifest]:
    """The SPMD graph and the manifest of a job that has been through all passes."""
    origins = job.program.symbols.origins.items()
    manifest = Manifest(
        job.mesh,
        job.inputs,
        job.outputs,
        [
            Weight(w.name or "", int(w.dtype or 0), job.spec(w), job.stages(w))
            for w in stored_weights(job)
        ],
        job.fallbacks,
        {
            name: (value.name or "", dim)
            for name, (value, dim) in origins
            if dim is not None and value.is_graph_input() and value.graph is job.program.graph
        },
        job.weight_bytes,
        job.flops,
        job.batch,
    )
    return snapshot(job), manifest
