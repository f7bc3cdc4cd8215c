"""The concrete sizes that a plan is optimized for. The rank programs are also valid for all other sizes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from functools import cached_property
from numbers import Real
from typing import NamedTuple

from autoparallel.errors import InputError
from autoparallel.ir.inference import Facts
from autoparallel.ir.inference.unproven_sizes import DEFAULT_SIZE
from autoparallel.sharding import Shape, Size
from autoparallel.sharding.sizes import evaluate, product


class Workload(NamedTuple):
    """One kind of step, such as a prefill."""

    weight: float  # how often it occurs, relative to the others
    dims: Mapping[str, int]


class PlanSizes:
    """Evaluates symbolic sizes. A dim takes its value from `dims`, else from `defaults`, else from an estimate."""

    def __init__(
        self, facts: Facts, dims: Mapping[str, int], defaults: Mapping[str, int], estimate: bool = True
    ) -> None:
        """If `estimate` is False, every unbounded size that depends on data is 1."""
        names = facts.declared_names
        _check_dims(dims, names)
        self._arguments = facts, dims, defaults
        self._values = dict.fromkeys(facts.symbol_origins, DEFAULT_SIZE if estimate else 1)
        for symbol, name in names.items():
            self._values[symbol] = dims.get(symbol, dims.get(name, defaults.get(symbol, DEFAULT_SIZE)))
        for symbol, name in names.items():
            terms = [term.strip() for term in name.split("+")]  # an exporter may name a dim `past + new`
            is_sum = len(terms) > 1 and all(term in names or term.isdecimal() for term in terms)
            if is_sum and symbol not in dims and name not in dims:
                self._values[symbol] = sum(self._values[term] if term in names else int(term) for term in terms)
        for symbol, size in facts.estimated_sizes.items():
            if estimate or symbol in facts.bounded_symbols:
                self._values[symbol] = max(evaluate(size, self._values), 0)
        self.inputs: Mapping[str, int] = {name: self._values[symbol] for symbol, name in names.items()}
        """The sizes of the inputs' dynamic dims, by their names in the model."""
        self.workloads: Sequence[tuple[float, PlanSizes]] = ()
        """The fraction of the steps and the sizes of each workload, if any. `self` then has the first one's sizes."""
        self._cache: dict[Size, int] = {}

    @staticmethod
    def from_workloads(workloads: Sequence[tuple[float, PlanSizes]]) -> PlanSizes:
        total = sum(weight for weight, _ in workloads)
        first = copy(workloads[0][1])
        first.workloads = [(weight / total, sizes) for weight, sizes in workloads]
        return first

    @cached_property
    def without_estimates(self) -> PlanSizes:
        """These sizes, with 1 for each unbounded size that depends on data."""
        if self.workloads:
            return PlanSizes.from_workloads([(weight, sizes.without_estimates) for weight, sizes in self.workloads])
        return PlanSizes(*self._arguments, estimate=False)

    def __call__(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        if size not in self._cache:
            self._cache[size] = max(evaluate(size, self._values), 0)
        return self._cache[size]

    def count_elements(self, shape: Shape) -> int:
        return self(product(map(self, shape)))


def parse_workloads(entries: Iterable[tuple[float, Mapping[str, int]]]) -> tuple[Workload, ...]:
    """Validate (weight, dims) pairs, and sort them by descending weight, independently of their order in `entries`."""
    workloads: list[Workload] = []
    for entry in entries:
        match entry:
            case (Real(), Mapping() as dims) if 0 < float(entry[0]) < math.inf and dims:
                workloads.append(Workload(float(entry[0]), dict(dims)))
            case _:
                raise InputError(f"a workload must be a positive weight and the sizes of some dims, got {entry!r}")
    return tuple(sorted(workloads, key=lambda workload: (-workload.weight, sorted(workload.dims.items()))))


def _check_dims(dims: Mapping[str, int], names: Mapping[str, str]) -> None:
    for name, size in dims.items():
        if name not in names and name not in names.values():
            known = ", ".join(dict.fromkeys(names.values())) or "none"
            raise InputError(f"the model's inputs have no dynamic dim '{name}'; they have: {known}")
        if size < 0:
            raise InputError(f"the size of the dim '{name}' must be at least 0, got {size}")
