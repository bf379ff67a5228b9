"""The native library: what it links, and that its few declarations are onnxruntime's."""

import re
import shutil
import subprocess

import pytest

from graphshard.runtime import native
from tests.runtime.samples import ROOT


def test_links_nothing_but_the_c_library():
    assert set(re.findall(rb"lib\w+\.so[.\d]*", native.PATH.read_bytes())) <= {
        b"libc.so.6",
        b"libpthread.so.0",
    }


@pytest.mark.full
def test_declarations_agree_with_the_header_of_onnxruntime(tmp_path):
    if not (shutil.which("micromamba") and shutil.which("cc")):
        pytest.skip("needs micromamba, to fetch onnxruntime's header, and a C compiler")
    prefix = ROOT / ".cache" / "onnxruntime-cpp"
    if not list(prefix.glob("**/onnxruntime_c_api.h")):
        package = ["-c", "conda-forge", "--no-deps", "onnxruntime-cpp=*=*cpu"]
        subprocess.run(["micromamba", "create", "-y", "-q", "-p", prefix, *package], check=True)
    ours = native.PATH.with_name("onnxruntime.h")
    functions = ["CreateStatus", *re.findall(r"AT\(\d+, (\w+)", ours.read_text())]
    fields = re.findall(r"\*([A-Z]\w+)", ours.read_text().partition("struct Op {")[2])
    assert (len(functions), len(fields)) == (14, 25)
    claims = [
        *(f"offsetof(Api, {name}) == offsetof(OrtApi, {name})" for name in functions),
        *(f"offsetof(Op, {name}) == offsetof(OrtCustomOp, {name})" for name in fields),
        "FAILED == ORT_FAIL && ANY_TYPE == ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED",
        "VARIADIC == INPUT_OUTPUT_VARIADIC && DEFAULT_MEMORY == OrtMemTypeDefault",
    ]
    includes = (f'#include "{h}"' for h in (next(prefix.glob("**/onnxruntime_c_api.h")), ours))
    source = tmp_path / "agree.c"
    source.write_text("\n".join([*includes, *(f'_Static_assert({c}, "");' for c in claims)]))
    subprocess.run(["cc", "-fsyntax-only", "-w", source], check=True)
