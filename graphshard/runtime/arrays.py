"""Named arrays in files (docs/format.md). No pickle is read or written."""

import re
import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import ml_dtypes  # noqa: F401 (lets safetensors read bfloat16)
import numpy as np
import onnx
import onnxruntime as ort
import safetensors.numpy
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from graphshard.errors import InputError
from graphshard.format.files import PathLike, atomic
from graphshard.runtime.values import to_host

Arrays = dict[str, NDArray[Any]]
_DAMAGE = (
    ValueError,
    TypeError,
    KeyError,
    EOFError,
    MemoryError,
    RuntimeError,
    zlib.error,
    DecodeError,
)
_SINGLE = (".npy", ".pb")  # files of one array


def read_arrays(path: PathLike, names: Sequence[str] = (), role: str = "input") -> Arrays:
    """The arrays of a file, or of a folder of files with one each. It is .npz unless its suffix
    says otherwise.

    `names` are the model's inputs or, by `role`, its outputs. They name an array that has no name.
    """
    path = Path(path)
    if path.is_dir():
        return _read_folder(path, names, role)
    found = _read_file(path)
    if path.suffix.lower() in _SINGLE and len(names) == 1 and names[0] not in found:
        return dict(zip(names, found.values(), strict=True))
    return _by_place(found, names, role)


def _read_folder(folder: Path, names: Sequence[str], role: str) -> Arrays:
    """ONNX's test data has input_0.pb and output_0.pb side by side."""
    other, found = re.compile(rf"(?!{role})(in|out)put_\d+"), {}
    for file in sorted(folder.iterdir()):
        if file.suffix.lower() in _SINGLE and (
            file.stem in names or not other.fullmatch(file.stem)
        ):
            ((name, array),) = _by_place(_read_file(file), names, role).items()
            if name in found:
                raise InputError(f"two files in {folder} hold {name!r}: remove one")
            found[name] = array
    if not found:
        raise InputError(f"cannot read {folder}: it is a folder with no .npy or .pb {role}s")
    return found


def _by_place(found: Arrays, names: Sequence[str], role: str) -> Arrays:
    places = {f"{role}_{at}": name for at, name in enumerate(names)}
    if len(found) > 1 or not found.keys().isdisjoint(names):
        return found
    return {places.get(name, name): array for name, array in found.items()}


def _read_file(path: Path) -> Arrays:
    try:
        with path.open("rb") as file:
            match path.suffix.lower():
                case ".safetensors":
                    return safetensors.numpy.load_file(path)
                case ".npy":
                    return {path.stem: _read_npy(file, path.stem)}
                case ".pb":
                    return _read_tensor(file.read(), path.stem)
                case ".onnx_adapter":
                    values = ort.AdapterFormat.read_adapter(str(path)).get_parameters()
                    return {name: to_host(v._ortvalue).copy() for name, v in values.items()}
            # np.load would take the array "a.npy" for "a".
            with zipfile.ZipFile(file) as archive:
                members = {member.removesuffix(".npy"): member for member in archive.namelist()}
                return {name: _read_npy(archive.open(at), name) for name, at in members.items()}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except zipfile.BadZipFile:
        raise InputError(
            f"{path} is truncated or not an .npz file: write it with np.savez(path, NAME=array)"
        ) from None
    except (*_DAMAGE, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read the arrays in {path}: {error}") from None


def write_arrays(path: PathLike, arrays: Mapping[str, Any]) -> None:
    """Write the kind of file that the suffix says, or else an .npz file, atomically."""
    check_room(path, arrays)
    plain = {name: _storable(path, name, array) for name, array in arrays.items()}
    with atomic(path) as scratch:
        if (suffix := Path(path).suffix.lower()) in _SINGLE:
            ((name, array),) = plain.items()
            with scratch.open("wb") as file:
                if suffix == ".npy":
                    np.lib.format.write_array(file, array, allow_pickle=False)
                else:
                    file.write(onnx.numpy_helper.from_array(array, name).SerializeToString())
            return
        if suffix == ".safetensors":
            try:
                safetensors.numpy.save_file(plain, scratch)
            except safetensors.SafetensorError as error:
                raise InputError(f"cannot write {path}: {error}") from None
            return
        # np.savez would take the names "file" and "allow_pickle" for its own arguments.
        with zipfile.ZipFile(scratch, "w") as archive:
            for name, array in plain.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)


def check_room(path: PathLike, names: Collection[str]) -> None:
    if Path(path).suffix.lower() in _SINGLE and len(names) != 1:
        raise InputError(f"{path} can hold one array, and there are {len(names)}: write an .npz")


def native(array: Any) -> NDArray[Any]:
    """`array` in this processor's byte order, the only one that onnxruntime reads."""
    given = np.asarray(array)
    return given if given.dtype.isnative else given.astype(given.dtype.newbyteorder("="))


def _read_tensor(content: bytes, stem: str) -> Arrays:
    tensor = onnx.load_tensor_from_string(content)
    if not tensor.data_type or tensor.external_data:
        raise ValueError("it is no TensorProto that holds its own data")
    return {tensor.name or stem: onnx.numpy_helper.to_array(tensor)}


def _read_npy(member: IO[bytes], name: str) -> NDArray[Any]:
    with member:
        try:
            return native(np.lib.format.read_array(member, allow_pickle=False))
        except ValueError as error:
            pickled = "allow_pickle" in str(error)
            why = (
                "it holds Python objects; save numbers, or text as dtype str" if pickled else error
            )
            raise ValueError(f"{name!r}: {why}") from None


def _storable(path: PathLike, name: str, array: Any) -> NDArray[Any]:
    if not isinstance(array, np.ndarray | np.generic):
        raise InputError(f"cannot write {name!r} to {path}: it is not a tensor; use a Session")
    return np.asarray(array, str if array.dtype == object else None, "C")
