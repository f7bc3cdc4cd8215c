"""Partitions the models of a directory on one mesh, so that they fit together within one memory limit.

A rank keeps the weights of all models resident, and runs one step at a time.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from autoparallel.cluster.units import format_size
from autoparallel.compiler.options import CompileOptions
from autoparallel.compiler.parts import Parts, get_resident_bytes, predict_combined_peak
from autoparallel.compiler.source_directory import SourceDirectory
from autoparallel.errors import AutoParallelError, InputError
from autoparallel.ir import Program, load

type _Compile = Callable[[Path | Program, CompileOptions], Parts]


def partition_together(source: SourceDirectory, compile_model: _Compile, options: CompileOptions) -> Parts:
    """Compile each model of `source`. In a mesh search, the largest model determines the mesh."""
    if len(source.models) == 1:
        models = {name: compile_model(file, options) for name, file in source.models.items()}
    elif options.training:
        names = ", ".join(file.name for file in source.models.values())
        raise InputError(f"a training step needs one model, and the directory has several: {names}.\nName one.")
    else:
        models = _MultiModelCompiler(source, compile_model, options).compile_all()
    return replace(next(iter(models.values())), models=models, _source=source)


class _MultiModelCompiler:
    def __init__(self, source: SourceDirectory, compile_model: _Compile, options: CompileOptions) -> None:
        self._compile_model, self._rank_count = compile_model, options.initial_mesh.size
        self._limit = options.hardware.get_weakest_device(range(self._rank_count)).memory
        self._programs = {name: load(file, need_weights=not options.plan_only) for name, file in source.models.items()}
        self._options = _get_options_by_model(self._programs, options)
        self._weight_bytes = {name: max(_count_weight_bytes(program), 1) for name, program in self._programs.items()}
        self._compiled: dict[str, Parts] = {}

    def compile_all(self) -> dict[str, Parts]:
        compiled = self._compiled
        for name in sorted(self._programs, key=self._weight_bytes.__getitem__, reverse=True):
            compiled[name] = self._compile_within_share(name)
        for name, parts in compiled.items():
            if parts.summary.peak_bytes > self._get_budget(name):
                compiled[name] = self._compile(name, self._get_budget(name))
        if self._limit < math.inf and (peak := predict_combined_peak(compiled.values())) > self._limit:
            raise AutoParallelError(
                f"the models do not fit together: a rank has {format_size(self._limit)}, and needs {format_size(peak)}."
            )
        return {name: replace(parts, _available_bytes=self._get_budget(name)) for name, parts in compiled.items()}

    def _get_budget(self, name: str) -> float:
        """Return the bytes per rank that the other compiled models leave for the model `name`."""
        return self._limit - sum(get_resident_bytes(parts) for other, parts in self._compiled.items() if other != name)

    def _compile_within_share(self, name: str) -> Parts:
        """Try a budget proportional to the model's weights, then one that leaves the remaining models their minimum."""
        budget, model_bytes = self._get_budget(name), self._weight_bytes[name]
        pending_bytes = sum(size for other, size in self._weight_bytes.items() if other not in self._compiled)
        if pending_bytes > model_bytes and budget < math.inf:
            try:
                return self._compile(name, budget * model_bytes / pending_bytes)
            except InputError:
                raise
            except AutoParallelError:
                budget -= (pending_bytes - model_bytes) / self._rank_count
        return self._compile(name, budget)

    def _compile(self, name: str, budget: float) -> Parts:
        options = replace(self._options[name], progress=lambda step: self._options[name].progress(f"{name}: {step}"))
        if self._compiled:
            options = replace(options, mesh=next(iter(self._compiled.values())).context.mesh.as_requested, devices=None)
        if budget < math.inf:
            options = replace(options, memory_limit=max(int(budget), 1))
        try:
            return self._compile_model(self._programs[name], options)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
        except AutoParallelError as error:
            hint = f"\nThe other models take the rest of {format_size(self._limit)}." if budget < math.inf else ""
            raise AutoParallelError(f"{name}: {error}{hint}\n--file selects among the directory's models.") from error


def _count_weight_bytes(program: Program) -> int:
    return sum(value.const_value.nbytes for value in program.values() if value.const_value is not None)


def _get_options_by_model(programs: Mapping[str, Program], options: CompileOptions) -> dict[str, CompileOptions]:
    """Give each option that names a dim or value to the models that have it. If none has it, all get it and raise."""
    declared = {model: program.facts.declared_names for model, program in programs.items()}
    dims = {model: {*names, *names.values()} for model, names in declared.items()}
    values = {model: {value.name or "" for value in program.values()} for model, program in programs.items()}

    def applies_to(model: str, pattern: str, names: Mapping[str, Iterable[str]]) -> bool:
        matches = [key for key in names if any(name == pattern or fnmatchcase(name, pattern) for name in names[key])]
        return model in matches or not matches

    def filter_sizes(model: str, sizes: Mapping[str, int] | None) -> dict[str, int]:
        return {dim: size for dim, size in (sizes or {}).items() if applies_to(model, dim, dims)}

    return {
        model: replace(
            options,
            dims=filter_sizes(model, options.dims),
            workloads=[(weight, local) for weight, sizes in options.workloads if (local := filter_sizes(model, sizes))],
            free_dims=[dim for dim in options.free_dims if applies_to(model, dim, dims)],
            cuts=[name for name in options.cuts if applies_to(model, name, values)],
            shardings=[pair for pair in options.shardings if applies_to(model, pair[0], values)],
            roles=[pair for pair in options.roles if applies_to(model, pair[0], values)],
            ties=[pair for pair in options.ties if applies_to(model, pair[1], values)],
        )
        for model in programs
    }
