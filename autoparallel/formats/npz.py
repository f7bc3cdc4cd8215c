"""Reads and writes inputs and outputs as .npz files, with arbitrary names and without pickle."""

import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import numpy as np

from autoparallel.errors import InputError, report_write_error
from autoparallel.formats.atomic_write import replace_file
from autoparallel.formats.values import Array, Value, is_ml_dtype


def read_npz(path: str | os.PathLike[str], containers: Mapping[str, str | None] | None = None) -> dict[str, Value]:
    """Return the values in the file `path`, by name.

    `containers` maps the name of each sequence or map to its type. Its elements are the entries `name[key]`.
    """
    values: dict[str, Value] = {}
    hint = "Write it with numpy.savez, with one array per name, and strings as numpy.str_ rather than objects."
    try:
        with ZipFile(path) as archive:
            for entry in archive.namelist():
                with archive.open(entry) as file:
                    values[entry.removesuffix(".npy")] = np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (BadZipFile, zlib.error, ValueError, EOFError, RuntimeError, MemoryError) as error:
        raise InputError(f"Cannot read {path} as an .npz file: {error}\n{hint}") from error
    for name, container_type in (containers or {}).items():
        entries = {key[len(name) :]: values.pop(key) for key in list(values) if key.startswith(f"{name}[")}
        try:
            if entries:
                values[name] = _build_container((container_type or "seq(").removeprefix("optional("), entries)
        except ValueError, KeyError:
            expected_type = container_type or "sequence"
            raise InputError(f"The entries '{name}[...]' of {path} do not form a {expected_type}.") from None
    return values


def _build_container(container_type: str, entries: Mapping[str, Array]) -> Value:
    """Build a value of `container_type`. The keys of `entries` are index suffixes, such as `[0][cat]`."""
    if container_type.startswith("map("):
        key_type = str if container_type.startswith("map(string") else int
        return {key_type(key[1:-1]): array.item() for key, array in entries.items()}
    if not container_type.startswith("seq("):
        return entries[""]
    items: dict[int, dict[str, Array]] = {}
    for key, array in entries.items():
        index, _, rest = key[1:].partition("]")
        items.setdefault(int(index), {})[rest] = array
    return [_build_container(container_type.removeprefix("seq("), items[index]) for index in range(len(items))]


def write_npz(path: str | os.PathLike[str], values: Mapping[str, Value]) -> None:
    """Write `values` to `path` atomically, in the form that `read_npz` reads."""
    write_arrays(path, (entry for name, value in values.items() for entry in flatten_value(name, value)))


def write_arrays(path: str | os.PathLike[str], arrays: Iterable[tuple[str, Array]], is_durable: bool = False) -> None:
    """Write the named `arrays` atomically to `path`, adding no suffix. With `is_durable`, also flush them to disk."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write {path}: it is not a regular file.")
    with report_write_error(path), replace_file(target, is_durable) as temporary, ZipFile(temporary, "w") as archive:
        for entry, array in arrays:
            with archive.open(f"{entry}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)


def flatten_value(name: str, value: Value) -> Iterator[tuple[str, Array]]:
    """Yield the arrays of `value`, under their names in an .npz file."""
    if isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten_value(f"{name}[{key}]", item)
    elif value is not None:
        array = np.asarray(value)
        if is_ml_dtype(array.dtype):  # the .npy format cannot name these dtypes, so store raw bytes
            array = array.view((np.void, array.itemsize))
        yield name, array.astype(str) if array.dtype.kind == "O" else array
