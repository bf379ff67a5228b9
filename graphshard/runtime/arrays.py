"""Named arrays in .npz and .safetensors files. No pickle is read or written."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (lets safetensors read bfloat16)
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from graphshard.errors import InputError
from graphshard.format.files import PathLike, atomic

_DAMAGE = (ValueError, TypeError, EOFError, MemoryError, RuntimeError, zlib.error)


def read_arrays(path: PathLike) -> dict[str, NDArray[Any]]:
    """The arrays of a .safetensors file, or else of an .npz file."""
    path = Path(path)
    try:
        with path.open("rb") as file:
            if _is_safetensors(path):
                return safetensors.numpy.load_file(path)
            # np.load would take the array "a.npy" for "a".
            with zipfile.ZipFile(file) as archive:
                return {
                    n.removesuffix(".npy"): _read_member(archive, n) for n in archive.namelist()
                }
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except zipfile.BadZipFile:
        raise InputError(
            f"{path} is truncated or not an .npz file: write it with np.savez(path, NAME=array)"
        ) from None
    except (*_DAMAGE, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read the arrays in {path}: {error}") from None


def write_arrays(path: PathLike, arrays: Mapping[str, Any]) -> None:
    """Write a .safetensors file, or else an .npz file, atomically and under exactly that name."""
    plain = {name: _storable(path, name, array) for name, array in arrays.items()}
    with atomic(path) as scratch:
        if _is_safetensors(Path(path)):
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


def native(array: Any) -> NDArray[Any]:
    """`array` in this processor's byte order, the only one that onnxruntime reads."""
    given = np.asarray(array)
    return given if given.dtype.isnative else given.astype(given.dtype.newbyteorder("="))


def _is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


def _read_member(archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    with archive.open(name) as member:
        try:
            return native(np.lib.format.read_array(member, allow_pickle=False))
        except ValueError as error:
            pickled = "allow_pickle" in str(error)
            why = (
                "it holds Python objects; save numbers, or text as dtype str" if pickled else error
            )
            raise ValueError(f"{name.removesuffix('.npy')!r}: {why}") from None


def _storable(path: PathLike, name: str, array: Any) -> NDArray[Any]:
    if not isinstance(array, np.ndarray | np.generic):
        raise InputError(f"cannot write {name!r} to {path}: it is not a tensor; use a Session")
    return np.asarray(array, str if array.dtype == object else None, "C")
