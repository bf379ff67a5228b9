"""What the tests ask of one rank with an accelerator."""

import numpy as np

from graphshard.format import ops
from graphshard.runtime.execute.executor import Executor
from graphshard.runtime.values import to_host
from graphshard.training.worker.shipped import Runner, Shipped
from tests.format.handmade import parse

ONES = np.ones((2, 2), np.float32)
PRODUCT = "g (float[2, 2] x, float[2, 2] w) => (float[2, 2] y) { y = MatMul (x, w) }"
GATHERED = """
g (float[2, 2] x) => (float[2, 2] y)
<float[2, 2] shard = {1, 1, 1, 1}, int64[1] counts = {2}, float[2, 2] w> {
    w = ai.graphshard.AllGather <axes = ["x"], dim = 0> (shard, counts)
    y = MatMul (x, w)
}"""
# Neither an input nor an output is ever empty.
SUM_OF_ROWS = """
g (float[2, 2] x, int64[1] stop) => (float y) <int64[1] start = {0}, float[n, 2] rows> {
    rows = Slice (x, start, stop)
    y = ReduceSum <keepdims = 0> (rows)
}"""


def placed(text):
    model = parse(text)
    for info in *model.graph.input, *model.graph.value_info, *model.graph.output:
        if info.type.tensor_type.elem_type == 1:
            info.metadata_props.add(key=ops.LOCATION, value=ops.DEVICE)
    return model


class DeviceTransport:
    """Stands for NCCL, as a transport that wants its operands on the device."""

    def holds(self, code):
        return True

    def borrow(self, value):
        assert value.device_name() != "cpu"
        return to_host(value)

    def hand_over(self, tensors):
        return tensors


class OnDevice:
    def __init__(self, rank):
        self.rank, self.uploads = rank, 0
        upload = self.upload = rank.engine.provider.upload

        def counted(array):
            self.uploads += 1
            return upload(array)

        rank.engine.provider.upload = counted

    def round_trip(self, array):
        value = self.upload(array)
        return value.device_name(), to_host(value)

    def uploads_of_a_frozen_weight(self):
        runner, tensors = Runner(self.rank, Shipped.of(placed(PRODUCT), {"w": "w"})), {"w": ONES}

        def step():
            runner.place(tensors)
            return runner.begin(tensors, {"x": ONES}).finish()["y"]

        return self._count(step)

    def uploads_of_a_gathered_weight(self):
        self.rank.transport.device_memory = lambda provider: DeviceTransport()
        executor = Executor.of(self.rank, placed(GATHERED))
        return self._count(lambda: executor.compute({"x": ONES})[0])

    def sum_of_rows_after_a_failure(self, rows):
        def fail(*_):
            raise RuntimeError("some new words")

        executor = Executor.of(self.rank, placed(SUM_OF_ROWS))
        executor.steps[0]._run_bound = fail
        return float(to_host(executor.compute({"x": ONES, "stop": np.array([rows])})[0]))

    def _count(self, run):
        """The uploads up to the end of each of three runs."""
        counts = []
        for _ in range(3):
            np.testing.assert_array_equal(to_host(run()), 2 * ONES)
            counts.append(self.uploads)
            self.uploads = 0
        return counts
