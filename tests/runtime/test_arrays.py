import zipfile

import ml_dtypes
import numpy as np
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


def test_bad_files_are_named(tmp_path):
    np.savez(tmp_path / "objects.npz", x=np.array([{}]))
    np.save(tmp_path / "single.npy", np.ones(1))
    (tmp_path / "empty.npz").touch()
    (tmp_path / "junk.safetensors").write_text("junk")
    with zipfile.ZipFile(tmp_path / "other.npz", "w") as archive:
        archive.writestr("notes.txt", "no array at all")
    for name, cause in {
        "absent.npz": "No such file",
        "objects.npz": "'x': it holds Python objects",
        "single.npy": "not an .npz file",
        "empty.npz": "truncated",
        "junk.safetensors": "header",
        "other.npz": "notes.txt",
    }.items():
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            read_arrays(tmp_path / name)
