"""Shard an ONNX model over a device mesh and run it on stock onnxruntime."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphshard.api.annotate import annotate as annotate
    from graphshard.api.calibrate import calibrate as calibrate
    from graphshard.api.choose_plan import choose_plan as choose_plan
    from graphshard.api.doctor import doctor as doctor
    from graphshard.api.rewrite import rewrite as rewrite
    from graphshard.dropin.session import Session as Session
    from graphshard.errors import GraphshardError as GraphshardError
    from graphshard.errors import InputError as InputError
    from graphshard.errors import RunError as RunError
    from graphshard.exporting import export as export
    from graphshard.format.unroll import unroll as unroll
    from graphshard.generation import generate as generate
    from graphshard.report.diff import diff as diff
    from graphshard.report.explain import explain as explain
    from graphshard.report.inspect import inspect as inspect
    from graphshard.report.verify import verify as verify
    from graphshard.rules.custom import register_rule as register_rule
    from graphshard.rules.rule import Rule as Rule
    from graphshard.runtime.run_script import launch as launch
    from graphshard.runtime.session import run as run
    from graphshard.serving import serve as serve
    from graphshard.sharding import Mesh as Mesh
    from graphshard.sharding import ShardingSpec as ShardingSpec
    from graphshard.training.loop import train as train
    from graphshard.training.trainer import Trainer as Trainer

# Imported on first use, so that a rank never pays for the compiler.
_HOMES = {
    "GraphshardError": "errors",
    "InputError": "errors",
    "Mesh": "sharding",
    "Rule": "rules.rule",
    "Trainer": "training.trainer",
    "train": "training.loop",
    "RunError": "errors",
    "Session": "dropin.session",
    "ShardingSpec": "sharding",
    "annotate": "api.annotate",
    "calibrate": "api.calibrate",
    "choose_plan": "api.choose_plan",
    "diff": "report.diff",
    "doctor": "api.doctor",
    "explain": "report.explain",
    "register_rule": "rules.custom",
    "export": "exporting",
    "generate": "generation",
    "rewrite": "api.rewrite",
    "inspect": "report.inspect",
    "launch": "runtime.run_script",
    "run": "runtime.session",
    "serve": "serving",
    "unroll": "format.unroll",
    "verify": "report.verify",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'graphshard' has no attribute {name!r}")
    return getattr(import_module(f"graphshard.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
