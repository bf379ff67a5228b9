"""Builds the native library with the C compiler of the ziglang package, so users need none."""

import platform
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = Path("graphshard/runtime/native")
FLAGS = ["-std=gnu23", "-O3", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-s"]
# Any processor of the architecture, and an old glibc: a wheel may be built for other machines.
TARGET = ["-target", f"{platform.machine()}-linux-gnu.2.17"] if sys.platform == "linux" else []


class BuildWithZig(build_ext):
    def build_extension(self, extension: Extension) -> None:
        output = Path(self.get_ext_fullpath(extension.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        compiler = [sys.executable, "-m", "ziglang", "cc", *TARGET]
        self.spawn([*compiler, *FLAGS, *extension.sources, "-o", str(output)])


library = Extension(
    "graphshard.runtime.native.library",
    sorted(map(str, NATIVE.glob("*.c"))),
    depends=sorted(map(str, NATIVE.glob("*.h"))),
    py_limited_api=True,  # it calls nothing of Python's, so one wheel serves every version
)
setup(
    ext_modules=[library],
    cmdclass={"build_ext": BuildWithZig},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
