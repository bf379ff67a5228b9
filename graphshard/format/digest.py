"""A sharded model's digest, which covers its .onnx file and, by their checksums, its weights."""

import hashlib
import itertools
import zlib
from functools import partial
from pathlib import Path

import onnx
import xxhash

from graphshard.errors import InputError
from graphshard.format import ops
from graphshard.format.files import read_content
from graphshard.format.manifest import Manifest
from graphshard.format.weights import DIGEST_LENGTH, UNSIGNED, WeightFile, weight_files

_PIECE_BYTES = 1 << 18
_VERSION_1_GROUP = 128  # files


def sign(model: onnx.ModelProto, manifest: Manifest) -> bytes:
    """Give `manifest` its digest and add it to `model`. Returns the bytes of the .onnx file."""
    manifest.digest = UNSIGNED
    entry = model.metadata_props.add(key=ops.MANIFEST, value=manifest.to_json())
    unsigned = model.SerializeToString(deterministic=True)
    manifest.digest = xxhash.xxh3_64_hexdigest(unsigned)[:DIGEST_LENGTH]
    entry.value = manifest.to_json()
    return model.SerializeToString(deterministic=True)


def check_digest(content: bytes, manifest: Manifest) -> None:
    """`content` is the .onnx file that `manifest` is from."""
    own = _field(manifest.digest).encode()
    at, view = content.find(own), memoryview(content)
    digest = xxhash.xxh3_64(view[:at])
    digest.update(_field(UNSIGNED).encode())
    digest.update(view[at + len(own) :])
    if digest.hexdigest()[:DIGEST_LENGTH] != manifest.digest:
        raise InputError("it is damaged, or was edited: copy it again, or rewrite again")


def check_version_1(path: Path, model: onnx.ModelProto, manifest: Manifest) -> None:
    """Version 1 has one digest for all its files, so it is checked where all of them are."""
    files = weight_files(manifest)
    if not all(path.with_name(file.name).is_file() for file in files):
        return
    checksums = []
    for _, alike in itertools.groupby(files, lambda file: file.shards[0].weight.name):
        while group := list(itertools.islice(alike, _VERSION_1_GROUP)):
            checksums.append([_crc32(file, path.parent) for file in group])
    text = ops.metadata(model)[ops.MANIFEST]
    entry = onnx.ModelProto(metadata_props=[{"key": ops.MANIFEST, "value": text}])
    digest = hashlib.sha256(read_content(path).replace(entry.SerializeToString(), b""))
    digest.update(f"{text.replace(_field(manifest.digest), _field(UNSIGNED))}{checksums}".encode())
    if digest.hexdigest()[:DIGEST_LENGTH] != manifest.digest:
        raise InputError(
            f"{path} or one of its weight files is damaged: copy them again, or rewrite again"
        )


def _field(digest: str) -> str:
    return f'"digest": "{digest}"'


def _crc32(file: WeightFile, folder: Path) -> int:
    crc = 0
    with file.opened(folder) as stream:
        for piece in iter(partial(stream.read, _PIECE_BYTES), b""):
            crc = zlib.crc32(piece, crc)
    return crc
