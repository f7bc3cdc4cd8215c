"""The file `manifest.json` of an output directory: all that the runtime needs besides the rank programs."""

import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import msgspec

from autoparallel.errors import InputError
from autoparallel.formats.assumptions import StoredAssumption
from autoparallel.formats.atomic_write import UnfinishedWriteError, read_listing
from autoparallel.formats.concurrency import Concurrency
from autoparallel.formats.json_decoding import Natural, check_format_version, decode_json, report_corruption
from autoparallel.formats.memory import MemoryProfile
from autoparallel.formats.migration import migrate_manifest
from autoparallel.formats.model_metadata import SourceDescription
from autoparallel.formats.models import find_model_directories
from autoparallel.formats.ragged import RaggedAttention
from autoparallel.formats.states import StateSpec, StateStorage
from autoparallel.formats.training import TrainingSpec
from autoparallel.sharding import ProcessMesh, TensorDistAttr, parse_size
from autoparallel.sharding.sizes import get_symbols

FILE_NAME = "manifest.json"
PLAN_FILE = "plan.json"
FORMAT_VERSION = 3
"""Version 2 adds `training`. In version 3 the rank programs have the keys of `metadata.py`."""


def get_main_file_name(rank: int) -> str:
    return f"rank{rank}.onnx"


def get_startup_file_name(rank: int) -> str:
    return f"rank{rank}.startup.onnx"


def resolve_data_directory(directory: str | os.PathLike[str]) -> Path:
    """Return the directory that holds the files after following symlinks, as in a model hub's cache of blobs."""
    return Path(directory, FILE_NAME).resolve().parent


@dataclass(frozen=True)
class DefaultValue:
    """The value of an optional input that is not fed."""

    shape: tuple[Natural, ...]
    elements: str | tuple[str, ...]  # little-endian bytes in base64, or the elements of a string tensor


@dataclass(frozen=True)
class IOSpec:
    """An input or output of the unsplit model, with its layout and the ranks that have it."""

    name: str
    dtype: str | None  # a numpy dtype name or "string"; None for a sequence, map or optional
    shape: tuple[Natural | str, ...] | None  # the global shape; None if the number of dims is unknown
    layout: str
    ranks: tuple[int, ...]
    container: str | None = None  # the type of a non-tensor value, as ONNX Runtime prints it
    default: DefaultValue | None = None
    widens: tuple[str, ...] | None = None  # for a scalar that may be fed with shape [1]: the outputs that gain that dim
    table_rows: int | None = None  # the row count of the smallest table that every step indexes with this input

    def find_axis(self, symbol: str | None) -> int | None:
        """Return the first axis whose size is `symbol`, or None."""
        return self.shape.index(symbol) if self.shape and symbol in self.shape else None

    def to_json(self) -> dict[str, Any]:
        optional = ("container", "default", "widens", "table_rows")
        return {key: value for key, value in asdict(self).items() if value is not None or key not in optional}


@dataclass(frozen=True)
class StoredFile:
    """The size and checksum of a file when it was written, and the ranks that read it."""

    bytes: int
    crc32: int
    ranks: tuple[int, ...]

    @classmethod
    def from_path(cls, path: Path, ranks: Iterable[int]) -> StoredFile:
        crc = 0
        with open(path, "rb") as file:
            for chunk in iter(partial(file.read, 2**20), b""):
                crc = zlib.crc32(chunk, crc)
            return cls(file.tell(), crc, tuple(ranks))


@dataclass(frozen=True)
class _MeshField:
    mesh: str


@dataclass(frozen=True)
class Manifest:
    mesh: ProcessMesh
    inputs: tuple[IOSpec, ...]
    outputs: tuple[IOSpec, ...]
    size_inputs: dict[str, str]  # symbol -> the int64[1] input of the main programs that takes its global size
    files: dict[str, StoredFile]  # all files of the output except the manifest
    plan: dict[str, Any]
    assumptions: tuple[StoredAssumption, ...] = ()
    listed_weights: tuple[str, ...] = ()  # inputs of the source model that were turned into weights
    description: SourceDescription = field(default_factory=SourceDescription)
    concurrency: Concurrency = field(default_factory=Concurrency)
    training: TrainingSpec | None = None
    ragged_attention: RaggedAttention | None = None
    memory: MemoryProfile | None = None
    states: tuple[StateSpec, ...] = ()
    has_undescribed_attention: bool = False  # set by the migration if `ragged_attention` may be needed but is missing

    @property
    def is_plan_only(self) -> bool:
        """Whether the directory has only the plan for `explain`, and no programs."""
        return self.files.keys() == {PLAN_FILE}

    @property
    def containers(self) -> dict[str, str | None]:
        """The types of the non-tensor inputs and outputs, by name. A type that was not recorded is None."""
        return {spec.name: spec.container for spec in (*self.inputs, *self.outputs) if spec.dtype is None}

    def get_declared_shape(self, spec: IOSpec) -> list[int | str | None]:
        """Return the shape of the input or output `spec` as ONNX Runtime reports it for the source model.

        An output gets its inferred static sizes, and its whole inferred shape if the declared one has another rank.
        """
        inferred = list[int | str | None](spec.shape or ())
        if spec in self.inputs:
            return list(self.description.input_shapes.get(spec.name, inferred))
        declared = self.description.output_shapes.get(spec.name)
        if declared is None or (spec.shape is not None and len(declared) != len(inferred)):
            return inferred
        if spec.shape is None:
            return list(declared)
        return [size if isinstance(size, int) else dim for size, dim in zip(inferred, declared)]

    def get_state_specs(self, ties: Mapping[str, str]) -> tuple[StateSpec, ...]:
        """Return a spec for each of `ties`, a map from input names to output names, in the order of the inputs.

        A user may tie any pair, so a pair that is not among `states` is described from its shapes.
        """
        recorded = {(state.input, state.output): state for state in self.states}
        outputs = {spec.name: spec for spec in self.outputs}
        return tuple(
            recorded.get((spec.name, ties[spec.name])) or self._build_state_spec(spec, outputs[ties[spec.name]])
            for spec in self.inputs
            if spec.name in ties
        )

    def record_states(self, ties: Mapping[str, str]) -> Manifest:
        """Return a copy whose `states` describe `ties`, which maps the names of inputs to those of outputs."""
        return replace(self, states=self.get_state_specs(ties))

    def _build_state_spec(self, input_spec: IOSpec, output_spec: IOSpec) -> StateSpec:
        """Describe the state that results if `output_spec` feeds `input_spec` in the next step."""
        batch, growing_axes, static_sizes = self.concurrency.batch, [], {}
        source_dims = dict(enumerate(self.description.output_shapes.get(output_spec.name, ())))
        dims = zip(input_spec.shape or (), self.get_declared_shape(input_spec), self.get_declared_shape(output_spec))
        for axis, (symbol, input_dim, output_dim) in enumerate(dims):
            if isinstance(symbol, str) and symbol != batch:
                # Shape inference may have replaced a symbol that both sides declare, such as a head size, by its value.
                if input_dim is None or input_dim not in (output_dim, source_dims.get(axis)):
                    growing_axes.append(axis)
                if isinstance(output_dim, int):
                    static_sizes[axis] = output_dim
        growing_axes = [axis for axis in growing_axes if axis not in static_sizes] or growing_axes
        shape = input_spec.shape and tuple(
            dim if axis in growing_axes else static_sizes.get(axis, dim) for axis, dim in enumerate(input_spec.shape)
        )
        storage: StateStorage = "dense"
        if self.ragged_attention and input_spec.name in self.ragged_attention.caches:
            storage = "sliding" if input_spec.name in self.ragged_attention.sliding_caches else "ragged"
        batch_axis = input_spec.find_axis(batch)
        return StateSpec(input_spec.name, output_spec.name, shape, batch_axis, tuple(growing_axes), storage)

    def to_json(self) -> str:
        document = {
            "format_version": FORMAT_VERSION,
            "mesh": str(self.mesh),
            "inputs": [spec.to_json() for spec in self.inputs],
            "outputs": [spec.to_json() for spec in self.outputs],
            "size_inputs": dict(sorted(self.size_inputs.items())),
            "assumptions": [asdict(assumption) for assumption in self.assumptions],
            "listed_weights": self.listed_weights,
            "description": self.description.to_json() if self.description.metadata else None,
            "concurrency": asdict(self.concurrency),
            "states": [asdict(state) for state in self.states],
            **({"training": asdict(self.training)} if self.training else {}),
            **({"ragged_attention": asdict(self.ragged_attention)} if self.ragged_attention else {}),
            **({"memory": asdict(self.memory)} if self.memory else {}),
            "files": {name: asdict(self.files[name]) for name in sorted(self.files)},
            "plan": self.plan,
        }
        return json.dumps(document, indent=2) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes, read_plan: Callable[[], bytes] | None = None) -> Manifest:
        """Parse and migrate a manifest. Its file names are validated, but the files need not exist.

        `read_plan` returns the content of `plan.json`, from which the migration recovers what a manifest lacks.
        """
        with report_corruption():
            document = decode_json(text, dict[str, Any])
            check_format_version(document, FORMAT_VERSION)
            mesh = ProcessMesh(msgspec.convert(document, _MeshField).mesh)
            manifest = msgspec.convert(document | {"mesh": mesh, "description": document.get("description") or {}}, cls)
            manifest._check_values()
            manifest._check_files()
        return migrate_manifest(manifest, document, read_plan if PLAN_FILE in manifest.files else None)

    def _check_values(self) -> None:
        for spec in (*self.inputs, *self.outputs):
            self._check_ranks(spec.name, spec.ranks)
            get_io_layout(spec, self.mesh)
        required_symbols = {*self.size_inputs, *(self.memory.input_symbols if self.memory else ())}
        for assumption in self.assumptions:
            required_symbols |= get_symbols(parse_size(assumption.excess))
        if unknown := required_symbols - {size for spec in self.inputs for size in spec.shape or ()}:
            raise ValueError(f"no input has the dim '{min(unknown)}'")
        if unknown_axes := set(self.concurrency.replica_axes) - set(self.mesh.axes):
            raise ValueError(f"its mesh has no axis '{min(unknown_axes)}'")
        next_values = self.training.next_values if self.training else {}
        if missing := {*next_values, *next_values.values()} - {spec.name for spec in (*self.inputs, *self.outputs)}:
            raise ValueError(f"the trained tensor '{min(missing)}' is not an input or output")
        dim_counts = {spec.name: len(spec.shape or ()) for spec in self.inputs}
        outputs = {spec.name for spec in self.outputs}
        for state in self.states:
            last_axis = max((*state.growing_axes, -1 if state.batch_axis is None else state.batch_axis))
            if state.output not in outputs or last_axis >= dim_counts.get(state.input, -1):
                raise ValueError(f"the state '{state.input}' does not match the inputs and outputs")
        if unassigned := [spec.name for spec in self.outputs if not spec.ranks]:
            raise ValueError(f"no rank produces the output '{unassigned[0]}'")

    def _check_files(self) -> None:
        for name, file in self.files.items():
            if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII) or name == FILE_NAME:
                raise ValueError(f"the file '{name}' is outside the directory or has an invalid name")
            self._check_ranks(name, file.ranks)
        name_getters = get_main_file_name, get_startup_file_name
        programs = (get_name(rank) for rank in range(self.mesh.size) for get_name in name_getters)
        unlisted = next((name for name in programs if name not in self.files), None)
        if unlisted and not self.is_plan_only:
            raise ValueError(f"{unlisted} is missing from its files")

    def _check_ranks(self, name: str, ranks: Iterable[int]) -> None:
        if not all(0 <= rank < self.mesh.size for rank in ranks):
            raise ValueError(f"'{name}' is assigned to a rank that the mesh {self.mesh} lacks")

    @classmethod
    def read(
        cls,
        directory: str | os.PathLike[str],
        require_files: bool = True,
        allow_plan_only: bool = False,
        allow_training: bool = False,
    ) -> Manifest:
        """Read the manifest of the output `directory`. Raise InputError if it is missing, damaged or of the wrong kind.

        Args:
            directory: The output directory.
            require_files: Whether all listed files must exist. A remote host has only those of its ranks.
            allow_plan_only: Whether to accept an output of `--plan-only`. Implies `allow_training`.
            allow_training: Whether to accept a training step.
        """
        path = Path(directory, FILE_NAME)
        try:
            manifest = cls.from_json(read_listing(path), Path(directory, PLAN_FILE).read_bytes)
        except UnfinishedWriteError:
            raise
        except OSError as error:
            if len(directories := find_model_directories(directory)) > 1:
                listed = "".join(f"\n  {subdirectory}" for subdirectory in directories.values())
                raise InputError(f"{directory} holds several models. Give one of them:{listed}") from None
            hint = "Give a directory that `autoparallel partition` wrote."
            raise InputError(f"Cannot read {path}: {error.strerror}.\n{hint}") from error
        except InputError as error:
            raise InputError(f"Cannot read {path}: {error}.\nPartition the model again.") from error
        if manifest.is_plan_only and not allow_plan_only:
            raise InputError(f"{directory} holds only a plan, for `explain`.\nPartition again without --plan-only.")
        if manifest.training and not (allow_training or allow_plan_only):
            raise InputError(f"{directory} holds a training step.\nUse `autoparallel train`, and partition its export.")
        for name in manifest.files if require_files else ():
            manifest._check_path(Path(directory), name, "Copy the whole directory, or partition again.")
        return manifest

    def check_contents(self, directory: str | os.PathLike[str], rank: int | None = None) -> None:
        """Verify the checksums of all files, or those of `rank`. This detects another model's weights."""
        names = [name for name, file in self.files.items() if rank is None or rank in file.ranks]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(partial(self.check_file, directory, hint="Copy it to this rank's host."), names))

    def check_file(self, directory: str | os.PathLike[str], name: str, hint: str) -> None:
        """Verify the size and checksum of the file `name`. `hint` tells the user what to do if it is missing."""
        path, stored = Path(directory, name), self.files[name]
        self._check_path(Path(directory), name, hint)
        try:
            if StoredFile.from_path(path, stored.ranks) != stored:
                raise _build_mismatch_error(path, "its checksum differs")
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error

    def _check_path(self, directory: Path, name: str, hint: str) -> None:
        path = directory / name
        if not os.path.isfile(path):
            raise InputError(f"{path} is missing.\n{hint}")
        if path.resolve().parent != resolve_data_directory(directory):
            raise InputError(f"{path} is outside the directory of its manifest.\nReplace symlinks with copies.")
        if (size := path.stat().st_size) != self.files[name].bytes:
            raise _build_mismatch_error(path, f"it has {size:,} bytes, not {self.files[name].bytes:,}")


def _build_mismatch_error(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path} is damaged, or is from another partition than {FILE_NAME}: {cause}.\n"
        "Copy the whole directory again, or partition again."
    )


def get_io_layout(spec: IOSpec, mesh: ProcessMesh) -> TensorDistAttr:
    """Return the parsed layout of `spec`. Specs of equal shape and layout share one object, and thus its caches."""
    return _parse_layout(spec.layout, spec.shape, mesh)


@lru_cache(256)
def _parse_layout(text: str, sizes: tuple[int | str, ...] | None, mesh: ProcessMesh) -> TensorDistAttr:
    if sizes is None:
        return TensorDistAttr.replicated(mesh, None)
    shape = tuple(parse_size(size) if isinstance(size, str) else size for size in sizes)
    return TensorDistAttr.parse(text, mesh, shape)
