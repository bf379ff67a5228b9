"""A user's script under a launcher. It also notes what lies on its own rank."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import onnx

import graphshard
from graphshard.format import ops
from graphshard.runtime.execute.segment import Segment

folder, mesh = Path(sys.argv[1]), sys.argv[2]
data = dict(np.load(folder / "data.npz"))
report = {"errors": []}
options = {"mesh": mesh, "loss": "causal-lm", "lr": 0.01}

with graphshard.Trainer(folder / "in.onnx", **options) as trainer:
    learner = trainer._engine.ranks._object
    batches = [
        {name: a[at : at + 8, : 4 + at // 8] for name, a in data.items()} for at in (0, 8, 16)
    ]
    own = {name: array[[int(os.environ["RANK"])]] for name, array in data.items()}
    for mistake in lambda: trainer.step(own), lambda: trainer.save(folder / "absent/out.onnx"):
        try:
            mistake()
        except graphshard.InputError as error:
            report["errors"].append(str(error))
    report["losses"] = [trainer.step(batch).loss for batch in batches]
    report["held_out"] = trainer.evaluate(batches[0])
    trainer.checkpoint(folder / "saved")
    trainer.save(folder / "out.onnx")

    graph = onnx.load_from_string(trainer._engine.compiled.shipped.model.tobytes()).graph
    locations = {info.name: ops.metadata(info)[ops.LOCATION] for info in graph.value_info}
    report["slice_ends"] = [
        locations[node.input[2]]
        for node in graph.node
        if node.op_type == "Slice" and node.output[0] == "own"
    ]
    executor = learner.gradient.executor
    report["host_devices"] = [
        [device.device_type() == device.cpu(), device.device_id()]
        for step in (executor._checks, *executor.steps)
        if isinstance(step, Segment)
        for name, device in step._devices.items()
        if locations.get(name) == ops.HOST
    ]
    report["held"] = sum(array.size for array in learner.tensors.values())

with graphshard.Trainer(folder / "in.onnx", resume=folder / "saved", **options) as trainer:
    report["resumed"] = trainer.evaluate(batches[0])
(folder / f"rank-{os.environ['RANK']}.json").write_text(json.dumps(report))
