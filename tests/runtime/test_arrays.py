import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest

from graphshard import InputError
from graphshard.runtime.arrays import read_arrays, write_arrays

NAMES = ["file", "allow_pickle", "a/b:0", "/a", "../a", "a", "a.npy", "é ☃"]


@pytest.mark.parametrize("file", ["out.npz", "no suffix", "out.SafeTensors"])
def test_any_name_comes_back(tmp_path, file):
    arrays = {name: np.full((index, 2), index).T for index, name in enumerate(NAMES)}
    arrays["scalar"] = np.array(True)
    write_arrays(tmp_path / file, arrays)
    assert [path.name for path in tmp_path.iterdir()] == [file]
    found = read_arrays(tmp_path / file)
    assert found.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def test_numpy_reads_strings_without_pickle(tmp_path):
    write_arrays(tmp_path / "out.npz", {"a/b:0": np.array(["zoë", ""], object)})
    with np.load(tmp_path / "out.npz") as archive:
        assert archive["a/b:0"].tolist() == ["zoë", ""]


@pytest.mark.parametrize("file", ["out.npz", "out.safetensors"])
def test_bfloat16_keeps_its_bytes(tmp_path, file):
    x = np.array([1.5, -3], ml_dtypes.bfloat16)
    write_arrays(tmp_path / file, {"x": x})
    assert read_arrays(tmp_path / file)["x"].tobytes() == x.tobytes()


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "out.npz"
    write_arrays(path, {"x": np.ones(1)})
    with pytest.raises(InputError, match=r"'y' .* is not a tensor"):
        write_arrays(path, {"x": np.zeros(1), "y": [np.zeros(1)]})
    assert read_arrays(path)["x"] == 1


def test_a_file_of_one_array_is_named_by_itself_or_by_the_model(tmp_path):
    def read(path, *arguments):
        return {name: array.item() for name, array in read_arrays(path, *arguments).items()}

    np.save(tmp_path / "mask.npy", np.array(1))
    for file, number, name in (
        ("input_0.pb", 2, ""),
        ("input_1.pb", 3, "a/b"),
        ("output_0.pb", 4, ""),
    ):
        onnx.save_tensor(onnx.numpy_helper.from_array(np.array(number), name), tmp_path / file)
    assert read(tmp_path / "mask.npy", ["ids"]) == {"ids": 1}
    assert read(tmp_path, ["ids", "a/b", "mask"]) == {"ids": 2, "a/b": 3, "mask": 1}
    (tmp_path / "mask.npy").unlink()
    assert read(tmp_path, ["y", "z"], "output") == {"y": 4}

    for file in "out.NPY", "out.pb":
        write_arrays(tmp_path / file, {"y": np.array(5)})
        with pytest.raises(InputError, match="can hold one array"):
            write_arrays(tmp_path / file, {"y": np.ones(1), "z": np.ones(1)})
    tensor = onnx.load_tensor(tmp_path / "out.pb")
    assert (tensor.name, onnx.numpy_helper.to_array(tensor), np.load(tmp_path / "out.NPY")) == (
        "y",
        5,
        5,
    )


def test_bad_files_are_named(tmp_path):
    np.savez(tmp_path / "objects.npz", x=np.array([{}]))
    np.save(tmp_path / "objects.npy", np.array([{}]))
    (tmp_path / "junk.pb").write_text("junk")
    (tmp_path / "junk.onnx_adapter").write_text("junk")
    (tmp_path / "empty.npz").touch()
    (tmp_path / "junk.safetensors").write_text("junk")
    with zipfile.ZipFile(tmp_path / "other.npz", "w") as archive:
        archive.writestr("notes.txt", "no array at all")
    for name, cause in {
        "absent.npz": "No such file",
        "objects.npz": "'x': it holds Python objects",
        "objects.npy": "it holds Python objects",
        "junk.pb": "",
        "junk.onnx_adapter": "",
        "empty.npz": "truncated",
        "junk.safetensors": "header",
        "other.npz": "notes.txt",
    }.items():
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            read_arrays(tmp_path / name)
