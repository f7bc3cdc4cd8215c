"""Finds the packages and builds the op library. All else is in pyproject.toml."""

import sys
from glob import glob
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext


class BuildPlainLibrary(build_ext):
    """ONNX Runtime loads it and Python doesn't, so its name carries no version of Python."""

    def get_ext_filename(self, fullname: str) -> str:
        return f"{Path(*fullname.split('.'))}.so"


library = Extension(
    "autoparallel.native.libautoparallel_ops",
    sources=sorted(glob("autoparallel/native/*.c")),
    depends=sorted(glob("autoparallel/native/*.h")),
    extra_compile_args=["-std=gnu11", "-O3", "-fwrapv", "-fvisibility=hidden", "-pthread"],
    # Its thread and its exit handler outlive the sessions that use it, so it must never be unloaded.
    extra_link_args=["-pthread", *(["-Wl,-z,nodelete"] if sys.platform == "linux" else [])],
    libraries=["dl"],
    optional=True,  # without a compiler, ranks run in segments
)

packages = find_packages(include=["autoparallel", "autoparallel.*"])
packages += [f"autoparallel_{name}" for name in find_packages(include=["passes", "passes.*"])]

setup(packages=packages, ext_modules=[library], cmdclass={"build_ext": BuildPlainLibrary})
