"""The constants of a model as onnxruntime reads them: dense, and one for each name."""

import math
from pathlib import Path

import numpy as np
import onnx

from graphshard.errors import InputError
from graphshard.format import ops

MAX_DENSE_BYTES = 2**31 - 1  # of all sparse tensors together


def settle_constants(path: Path, model: onnx.ModelProto) -> None:
    graphs = list(ops.graphs(model.graph))
    in_functions = [node for function in model.functions for node in ops.walk(function.node)]
    graphs += [graph for node in in_functions for graph in ops.subgraphs(node)]
    held = [
        attribute
        for node in (*ops.walk(model.graph.node), *in_functions)
        for attribute in node.attribute
        if attribute.HasField("sparse_tensor")
    ]
    sparse = [a.sparse_tensor for a in held] + [s for g in graphs for s in g.sparse_initializer]
    try:
        if sum(map(_dense_bytes, sparse)) > MAX_DENSE_BYTES:
            raise InputError(f"the sparse tensors of {path} take over the limit of 2 GB when dense")
        for attribute in held:
            dense = _dense(attribute.sparse_tensor, path.parent)
            name = attribute.name.removeprefix("sparse_")
            attribute.CopyFrom(onnx.helper.make_attribute(name, dense))
        for graph in graphs:
            last = [_dense(tensor, path.parent) for tensor in graph.sparse_initializer]
            del graph.sparse_initializer[:]
            _keep_last_definitions(graph, {tensor.name for tensor in last})
            graph.initializer.extend(last)
    except (ValueError, LookupError, TypeError, OSError, onnx.checker.ValidationError) as error:
        raise InputError(f"{path} has a sparse tensor that is not valid: {error}") from None


def _dense_bytes(sparse: onnx.SparseTensorProto) -> int:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(sparse.values.data_type)
    return abs(math.prod(sparse.dims)) * dtype.itemsize


def _dense(sparse: onnx.SparseTensorProto, folder: Path) -> onnx.TensorProto:
    values = onnx.numpy_helper.to_array(sparse.values, str(folder))
    dense = np.full(sparse.dims, "" if values.dtype == object else 0, values.dtype)
    if values.size:
        indices = onnx.numpy_helper.to_array(sparse.indices, str(folder))
        if indices.ndim > 1:
            dense.reshape(-1)[np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
        else:
            dense.reshape(-1)[np.ravel_multi_index((indices,), (dense.size,))] = values
    return onnx.numpy_helper.from_array(dense, sparse.values.name)


def _keep_last_definitions(graph: onnx.GraphProto, later: set[str]) -> None:
    """onnxruntime reads initializers, then Constant nodes, then sparse initializers."""
    seen = set(later)
    inputs = {value.name for value in graph.input}
    for at, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Constant" and node.domain in ("", "ai.onnx") and node.output:
            name = node.output[0]
            if name in seen:
                del graph.node[at]
            elif name in inputs:
                del graph.input[[value.name for value in graph.input].index(name)]
            seen.add(name)
    for at, tensor in reversed(list(enumerate(graph.initializer))):
        name = tensor.name
        if name in seen:
            del graph.initializer[at]
        seen.add(name)
