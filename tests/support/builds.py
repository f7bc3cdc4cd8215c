"""Builds of the op library for tests: with warnings as errors, with sanitizers, and against a mock of NCCL."""

import atexit
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest

import autoparallel.native
from autoparallel.native import FILE_NAME, LIBRARY_VARIABLE

SOURCES = Path(autoparallel.native.__file__).parent
STRICT = ["-std=gnu11", "-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Werror"]
SANITIZERS = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
SHARED = ["-shared", "-fPIC", "-pthread", "-Wl,-z,nodelete"]


def compile_c(*arguments):
    if shutil.which("gcc") is None or sys.platform != "linux":
        pytest.skip("it needs gcc on Linux")
    result = subprocess.run(["gcc", *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def get_include_flags(variable):
    """Return compiler flags for the directories in `variable`, which `scripts/fetch_headers` sets."""
    if variable not in os.environ:
        pytest.skip(f"{variable} does not say where the headers are")
    return [f"-isystem{directory}" for directory in os.environ[variable].split(os.pathsep)]


@cache
def _get_build_directory():
    directory = tempfile.mkdtemp(dir="/tmp")  # not under a TMPDIR that a test has set
    atexit.register(shutil.rmtree, directory)
    return Path(directory)


@cache
def build_sanitized():
    """Build the library with sanitizers, and return the environment variables that load it.

    The NCCL ops are registered for the CPU. MPI's maximum count is lowered, so that small tensors exceed it.
    """
    defines = ["-DMAX_BYTES=4096", '-DDEVICE_PROVIDER="CPUExecutionProvider"']
    library = _get_build_directory() / FILE_NAME
    compile_c(*STRICT, *SANITIZERS, *SHARED, "-O1", "-fwrapv", *defines, *SOURCES.glob("*.c"), "-o", library)
    # Python is not linked with C++'s runtime, which the sanitizer must find to follow exceptions.
    runtimes = [compile_c(f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    return {LIBRARY_VARIABLE: str(library), "LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}


def build_for_provider(name):
    """Build the library with the NCCL ops registered for the provider `name`, and return its path."""
    library = _get_build_directory() / f"{name}.so"
    compile_c(*STRICT, *SHARED, f'-DDEVICE_PROVIDER="{name}"', *SOURCES.glob("*.c"), "-o", library)
    return library


@cache
def build_with_nccl_mock():
    """Like `build_sanitized`, with one mock library as both NCCL and the CUDA runtime."""
    library, prefix = _get_build_directory() / "libnccl.so.2", Path(sys.prefix)
    mpi = [f"-isystem{prefix / 'include'}", prefix / "lib/libmpi.so.12", f"-Wl,-rpath,{prefix / 'lib'}"]
    source = Path(__file__).with_name("nccl_mock.c")
    compile_c(*STRICT, *SANITIZERS, *SHARED, "-Wl,-soname,libcudart.so.13", f"-I{SOURCES}", source, *mpi, "-o", library)
    return {**build_sanitized(), "LD_LIBRARY_PATH": str(_get_build_directory())}
