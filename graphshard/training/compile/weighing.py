"""How the sums of a batch's parts make its loss."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from graphshard.errors import InputError
from graphshard.format import ops
from graphshard.graph.program import KEPT
from graphshard.graph.publish import publish
from graphshard.passes.context import Context
from graphshard.passes.prepare.fold_sizes import FoldSizes
from graphshard.passes.results import Original
from graphshard.runtime.engine import InferenceSession
from graphshard.runtime.values import Array
from graphshard.training.compile.loss_terms import Formula, LossTerms

_FATAL = 4  # onnxruntime's log level; errors are raised


@dataclass(frozen=True)
class Weighing:
    """The ranks give a sum for each term of the loss, and each has a weight here."""

    weights: Sequence[Formula]
    #: Why the loss of a batch does not follow from its parts, if it does not.
    obstacle: str | None = None
    #: Counts for a model's own loss. Labels are counted without it.
    counter: ort.InferenceSession | None = None

    @classmethod
    def of_means(cls, number: int) -> "Weighing":
        """The mean of so many means, each with its own count."""

        def weight(at: int) -> Formula:
            return lambda counts: 1 / (number * counts[at])

        return cls([weight(at) for at in range(number)])

    @classmethod
    def of_own_loss(cls, context: Context, original: Original, loss: str) -> "Weighing":
        """Uses up `context`, of whose graph only the counts remain."""
        terms, program = LossTerms(context.program, context.resident), context.program
        one = program.constant(np.ones((), terms.sums.dtype.numpy() if terms.sums.dtype else None))
        program.graph.outputs[:] = [counts := terms.stack([*terms.counts, one])]
        counts.shape = ir.Shape([len(terms.counts) + 1])
        FoldSizes(context, original).run()
        for node in program.graph:
            node.metadata_props.pop(ops.REQUIRES, None)  # the ranks check these
            node.meta.pop(KEPT, None)
        program.remove_unused()
        if read := context.resident.intersection(program.graph.initializers):
            raise InputError(
                f"the size of {loss} depends on the trained weight {min(read)!r}: "
                "take the mean over a mask instead"
            )
        for value in [value for value in program.graph.inputs if not value.uses()]:
            program.graph.inputs.remove(value)
        ir.external_data.load_to_model(program.model)
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, _FATAL
        content = publish(program, []).SerializeToString()
        counter = InferenceSession(content, options, ["CPUExecutionProvider"])
        return cls(terms.weights, terms.obstacle, counter)

    def count(self, inputs: Mapping[str, Array]) -> Array:
        assert self.counter is not None
        feed = {value.name: inputs[value.name] for value in self.counter.get_inputs()}
        try:
            (counts,) = self.counter.run(None, feed)
        except Exception as error:  # onnxruntime's classes have no common base
            raise InputError(f"the model's loss cannot take this batch: {error}") from None
        return np.asarray(counts, float)

    def shares(self, counts: Iterable[Array]) -> Array:
        """Each term's weight, from the counts of all parts. A mean over nothing is 0."""
        total = np.sum(list(counts), axis=0, dtype=float)
        with np.errstate(all="ignore"):
            shares = np.array([weight(total) for weight in self.weights], float)
        return np.where(np.isfinite(shares), shares, 0)

    def require_parts(self, what: str, way_on: str) -> None:
        if self.obstacle:
            raise InputError(
                f"{what} would change the loss, since the graph does not show how its parts "
                f"combine: {self.obstacle}. {way_on}"
            )
