"""Run with the released graphshard on the path: stores one of everything in the working folder."""

import json
import shutil
import sys
from pathlib import Path

import graphshard
from graphshard.planner.cluster import Cluster, Processor, write_cluster

assert Path(graphshard.__file__).is_relative_to(sys.argv[1]), "this is not the released code"

for name, options in json.loads(sys.argv[2]).items():
    graphshard.rewrite("model.onnx", f"{name}.onnx", **options)
graphshard.annotate("model.onnx", "annotated.onnx", mesh="dp=2,tp=2")
graphshard.rewrite("model.onnx", "planned.onnx", mesh="tp=2", save_plan="plan.toml")
write_cluster("cluster.toml", Cluster(2, Processor(flops=2e10)), ["As calibrate writes it."])


def keep_step_3(training):
    if training.steps == 3:
        shutil.copytree("run", "checkpoint")


training = graphshard.train(
    "model.onnx",
    "tuned.onnx",
    mesh="fsdp=2",
    checkpoint="run",
    checkpoint_every=3,
    watch=keep_step_3,
    seed=1,
    **json.loads(sys.argv[3]),
)
Path("losses.json").write_text(json.dumps([line["loss"] for line in training.history]))
