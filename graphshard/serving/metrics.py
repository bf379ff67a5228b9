"""What the server counts, for Prometheus. No label holds anything that a client wrote."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        ours: dict[str, Any] = {"namespace": "graphshard", "registry": self.registry}
        timed: dict[str, Any] = ours | {"buckets": _SECONDS, "unit": "seconds"}
        self.requests = Counter("requests", "Requests that have ended.", ["path", "status"], **ours)
        self.prompt_tokens = Counter("prompt_tokens", "Tokens of prompts and inputs.", **ours)
        self.cached_tokens = Counter("cached_tokens", "Those found in the prefix cache.", **ours)
        self.generated_tokens = Counter("generated_tokens", "Tokens generated.", **ours)
        self.restarts = Counter("rank_restarts", "Times that the ranks were restarted.", **ours)
        self.up = Gauge("ranks_up", "1 while the ranks answer.", **ours)
        self.running = Gauge("sequences_running", "Sequences in the batch.", **ours)
        self.waiting = Gauge("sequences_waiting", "Sequences that wait for a slot.", **ours)
        self.first_token = Histogram("time_to_first_token", "From a request's arrival.", **timed)
        self.between_tokens = Histogram("time_between_tokens", "Each sequence's mean.", **timed)
        self.duration = Histogram("request_duration", "Of answers from the model.", **timed)
