import json
import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import graphshard
from graphshard import InputError
from tests.harness import assert_same, make_model, run_stock, shard
from tests.plan.exports import export

PRODUCT = "g (float[6, 4] a, float[4, 8] w) => (float[6, 8] y) { h = Relu(a) y = MatMul(h, w) }"


def annotate(folder, model, **plan):
    onnx.save(model, folder / "in.onnx")
    return graphshard.annotate(folder / "in.onnx", folder / "annotated.onnx", **plan).path


def assert_rewrites_alike(model, path, mesh, entries):
    direct, followed = shard(model, mesh, *entries), shard(path, None)
    assert followed.model.proto.graph == direct.model.proto.graph
    assert followed.model.manifest.mesh == graphshard.Mesh(mesh)
    assert followed.warnings == direct.warnings
    assert not followed.model.proto.configuration


@pytest.mark.parametrize(
    ("mesh", "entries"),
    [
        ("dp=2,tp=2", []),
        ("tp=4,one=1", ["h.0.mlp.down=replicate"]),
        ("a=2,b=3", ["*.up.weight=b+a,_", "embed=a,b,_"]),
        ("depth=2,row=2,col=2", []),
        ("fsdp=2,cp=2", ["h.0.mlp.down=replicate"]),
    ],
)
def test_the_annotated_model_rewrites_as_the_plan_does(tmp_path, mesh, entries):
    model, feed = export("dynamo")
    path = annotate(tmp_path, model, mesh=mesh, shard=entries)
    assert_rewrites_alike(model, path, mesh, entries)
    assert_same(run_stock(path, feed), run_stock(model, feed))


def test_nothing_else_changes(tmp_path):
    model, _ = make_model(PRODUCT, "w")
    first = onnx.load(annotate(tmp_path, model, mesh="old=3", shard=["a=old,_"]))
    annotated = onnx.load(annotate(tmp_path, first, mesh="x=2,y=2", shard=["w=_,x"]))
    onnx.checker.check_model(annotated)
    assert not annotated.graph.node[0].device_configurations
    (spec,) = annotated.graph.node[1].device_configurations.pop().sharding_spec
    groups = {entry.key: list(entry.value) for entry in spec.index_to_device_group_map}
    assert (spec.tensor_name, [groups[key] for key in spec.device]) == ("w", [[0, 1], [2, 3]])
    ((axis, (factor,)),) = [(dim.axis, dim.simple_sharding) for dim in spec.sharded_dim]
    assert (axis, factor.dim_value, factor.num_shards) == (1, 8, 2)
    assert (annotated.ir_version, annotated.configuration.pop().num_devices) == (11, 4)
    assert json.loads(annotated.metadata_props.pop().value)["version"] == 1
    annotated.ir_version = model.ir_version
    assert annotated == model


def test_a_value_inside_a_function_is_kept_in_metadata(tmp_path):
    text = """<ir_version: 10, opset_import: ["" : 20, "local" : 1]>
    g (float[6, 4] a) => (float[6, 4] y) { y = local.F(a) }
    <domain: "local", opset_import: ["" : 20]> F (x) => (z) { inner = Relu(x) z = Neg(inner) }"""
    model, _ = make_model(text)
    path = annotate(tmp_path, model, mesh="x=2", shard=["*inner*=_,x"])
    assert_rewrites_alike(model, path, "x=2", ["*inner*=_,x"])


def test_external_data_is_copied_beside_the_output(tmp_path):
    model, feed = make_model(PRODUCT, "w")
    expected, source = run_stock(model, feed), tmp_path / "in.onnx"
    onnx.save(model, source, save_as_external_data=True, location="in.data", size_threshold=0)
    graphshard.annotate(source, tmp_path / "in")
    assert (tmp_path / "in.1.data").exists()  # in.data is the source's
    (tmp_path / "out").mkdir()
    path = graphshard.annotate(source, tmp_path / "out" / "a.onnx", mesh="dp=2").path
    (tmp_path / "in.data").unlink()
    assert sorted(file.name for file in path.parent.iterdir()) == ["a.onnx", "a.onnx.data"]
    assert_same(run_stock(path, feed), expected)


@pytest.mark.full
def test_more_than_2_gb_are_streamed(tmp_path):
    model, _ = make_model(PRODUCT.replace("4", "k"), "w", sizes={"k": 4})
    weight, rows = model.graph.initializer[0], 70_000_000
    onnx.external_data_helper.set_external_data(weight, "in.data")
    weight.ClearField("raw_data")
    weight.dims[0] = rows
    (tmp_path / "in.onnx").write_bytes(model.SerializeToString())
    with (tmp_path / "in.data").open("wb") as file:
        file.seek(rows * 8 * 4 - 4)
        file.write(b"last")
    tracemalloc.start()
    graphshard.annotate(tmp_path / "in.onnx", tmp_path / "out.onnx", mesh="tp=2")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with (copy := tmp_path / "out.onnx.data").open("rb") as file:
        file.seek(rows * 8 * 4 - 4)
        end = file.read()
    copy.unlink()
    assert (end, peak < 200e6) == (b"last", True)


def test_a_strategys_annotation_counts_once_it_is_edited(tmp_path):
    model = onnx.load(annotate(tmp_path, make_model(PRODUCT, "w")[0], mesh="dp=2"))
    (dim,) = model.graph.node[1].device_configurations[0].sharding_spec[-1].sharded_dim
    dim.axis = 1
    assert "AllToAll" in shard(model, None).collectives


def foreign(devices, *shardings):
    """The product with annotations by onnx-ir alone: (node, value, axis, shards, devices)."""
    proto, feed = make_model(PRODUCT, "w")
    model = ir.from_proto(proto)
    model.ir_version = 11
    configuration = model.add_device_configuration("theirs", num_devices=devices)
    values = ir.convenience.create_value_mapping(model.graph)
    for node, name, axis, shards, order in shardings:
        model.graph[node].shard(
            values[name],
            configuration=configuration,
            axis=axis,
            num_shards=shards,
            device_indices=order,
        )
    return ir.to_proto(model), feed


@pytest.mark.parametrize(
    ("devices", "shardings", "mesh", "weight"),
    [
        (2, [(1, "w", -1, 2, [0, 1])], "axis0=2", "[4, 8:axis0]"),
        (4, [(1, "w", 0, 2, [])], "axis0=2,axis1=2", "[4:axis1, 8]"),
        (
            6,
            [(1, "w", 0, 2, range(6)), (1, "w", 1, 3, [])],
            "axis0=2,axis1=3",
            "[4:axis0, 8:axis1]",
        ),
        (4, [(1, "w", 1, 4, [0, 2, 1, 3])], "axis0=2,axis1=2", "[4, 8:axis1+axis0]"),
    ],
)
def test_another_tools_annotations(devices, shardings, mesh, weight):
    model, feed = foreign(devices, *shardings)
    sharded = shard(model, None)
    assert (str(sharded.model.manifest.mesh), sharded.spec("w")) == (mesh, weight)
    assert_same(sharded.run_unrolled(feed), run_stock(model, feed))


def test_a_use_that_differs_from_the_value_is_resharded():
    model, feed = foreign(2, (0, "h", 0, 2, [0, 1]), (1, "h", 1, 2, [0, 1]))
    sharded = shard(model, None)
    assert sharded.collectives == ["AllToAll", "AllReduce"]
    assert_same(sharded.run_unrolled(feed), run_stock(model, feed))


def test_annotations_without_their_metadata_keep_groups_and_factors(tmp_path):
    text = """g (float[2, 4] a, float[4, 12] w) => (float[2, 6] y) {
        packed = MatMul(a, w)
        gate, up = Split<axis = 1, num_outputs = 2>(packed)
        y = Mul(gate, up)
    }"""
    model, feed = make_model(text, "w")
    model = onnx.load(annotate(tmp_path, model, mesh="x=3,y=2", shard=["w=_,x"]))
    del model.metadata_props[:]
    sharded = shard(model, None)
    assert sharded.spec("w") == "[4, (2)(6:axis0)]"
    np.testing.assert_allclose(sharded.run_unrolled(feed)["y"], run_stock(model, feed)["y"], 1e-5)


@pytest.mark.parametrize(
    ("devices", "sharding", "message"),
    [
        (2, (1, "w", 1, 2, [1, 0]), r"'w' on node.*hold shards \[1, 0\]"),
        (4, (1, "w", 1, 2, [0, 1]), "each of the 4 devices exactly one shard"),
        (4, (1, "w", 1, 3, [0, 1, 2]), "3 shards do not fill 4 devices"),
        (4, (1, "w", 1, 2, [0, 1, 2]), "3 devices or groups for 2 shards"),
        (10**6, (1, "w", 1, 2, []), "give 1 to 4096"),
    ],
)
def test_annotations_that_no_mesh_gives(devices, sharding, message):
    with pytest.raises(InputError, match=message):
        shard(foreign(devices, sharding)[0], None)


@pytest.mark.parametrize(
    ("text", "message"), [('{"version": 2}', "has version 2"), ("[", "damaged"), ("{}", "damaged")]
)
def test_metadata_that_cannot_be_read(tmp_path, text, message):
    model = onnx.load(annotate(tmp_path, make_model(PRODUCT, "w")[0], mesh="dp=2"))
    model.metadata_props[0].value = text
    with pytest.raises(InputError, match=message):
        shard(model, None)
    assert shard(model, "dp=3").collectives == ["AllGather"]
