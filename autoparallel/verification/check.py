"""Runs an output directory on worker processes, and compares every output in every case with the reference."""

import math
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx

from autoparallel.errors import AutoParallelError, InputError, format_error
from autoparallel.formats.assumptions import AssumptionError
from autoparallel.formats.manifest import PLAN_FILE, IOSpec, Manifest, get_main_file_name
from autoparallel.formats.plan_record import PlanRecord
from autoparallel.ir.files import find_model_file
from autoparallel.runtime import Session
from autoparallel.verification import reference
from autoparallel.verification.cases import Case, CaseGenerator, Run, Values
from autoparallel.verification.comparison import Comparison, compare, compare_random, is_all_zeros, to_native_byte_order
from autoparallel.verification.coverage import Coverage, find_idle_axes
from autoparallel.verification.diagnosis import diagnose, may_be_quantization_noise
from autoparallel.verification.dims import CaseSizes
from autoparallel.verification.instrumented_copies import DirectoryCopy, ReferenceModel
from autoparallel.verification.nondeterminism import mark_nondeterministic
from autoparallel.verification.placements import PlannedValue, find_planned_values
from autoparallel.verification.reference import FilePath
from autoparallel.verification.report import Report
from autoparallel.verification.segments import SegmentChecker
from autoparallel.verification.tolerance import ErrorBound, Tolerance, compute_common_bound, compute_output_bounds
from autoparallel.verification.weights import find_wrong_weights

_USER_CASE_LABEL = "the given inputs"


def verify(
    model: FilePath | onnx.ModelProto | None,
    folder: FilePath,
    *,
    inputs: Values | None = None,
    expected: Values | None = None,
    dims: Mapping[str, int] | None = None,
    tolerance: float | None = None,
    threads: int | None = None,
    custom_ops: Sequence[FilePath] = (),
    seed: int = 0,
    backend: str = "mpi",
    executor: str | None = None,
    provider: str | None = None,
    provider_options: Mapping[str, object] | None = None,
) -> Report:
    """Compare the rank programs in `folder` with ONNX Runtime on the unsplit `model`.

    If the model amplifies rounding, it is compared in segments that each receive the unsplit model's values.

    Args:
        model: The unsplit model, which runs on the CPU. If it is too large to run, pass None, `inputs` and `expected`.
        folder: The output directory of `partition`.
        inputs: The inputs by name. By default, inputs are generated at several sizes.
        expected: The expected outputs by name, in place of `model`.
        dims: Fixed sizes for dynamic dims of the generated inputs.
        tolerance: The allowed error, relative to each output's scale. By default it is derived from the model's ops.
        threads: As for `Session`.
        custom_ops: Custom op libraries, for the ranks and the unsplit model.
        seed: The seed for generated inputs.
        backend: As for `Session`.
        executor: As for `Session`.
        provider: As for `Session`.
        provider_options: As for `Session`.

    Returns:
        The report. A difference raises no error, so check `Report.ok`.

    Raises:
        InputError: If the arguments conflict, or no inputs that the model accepts can be generated.
        AutoParallelError: If the ranks fail on inputs that the unsplit model accepts.
    """
    if (model is None) == (expected is None) or (model is None and inputs is None):
        raise InputError("Give either the unsplit model, or inputs and their expected outputs.")
    if dims and inputs is not None:
        raise InputError("dims applies only to generated inputs. Omit either --dim or --input.")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"tolerance must be finite and not negative, got {tolerance}.")

    def start_ranks(path: Path) -> Session:
        devices: dict[str, Any] = {"provider": provider, "provider_options": provider_options}
        session = Session(path, threads, backend, custom_ops, executor=executor, **devices)
        session.disable_memory_limit()  # the cases must cover sizes that the plan was not made for
        return session

    verifier = _Verifier(Path(folder), Manifest.read(folder), tolerance, start_ranks)
    user_inputs = None if inputs is None else {name: to_native_byte_order(value) for name, value in inputs.items()}
    if model is None:
        assert user_inputs is not None and expected is not None
        return verifier.compare_with_expected(Case(_USER_CASE_LABEL, user_inputs, expected))
    with tempfile.TemporaryDirectory(prefix="autoparallel-verify-") as temporary_directory:
        source = model if isinstance(model, onnx.ModelProto) else find_model_file(model)
        return verifier.compare_with_model(source, custom_ops, user_inputs, dims or {}, seed, Path(temporary_directory))


@dataclass(frozen=True)
class _Verifier:
    directory: Path
    manifest: Manifest
    tolerance: float | None
    start_ranks: Callable[[Path], Session]

    def compare_with_expected(self, case: Case) -> Report:
        _check_names("the expected outputs", case.expected.keys(), self.manifest.outputs)
        bounds = self._override_tolerance(_compute_rank_bounds(self.directory, self.manifest))
        with self.start_ranks(self.directory) as session:
            run = _create_runner(session)
            actual = run(case.inputs)
            random_outputs = [name for name, bound in bounds.items() if bound.may_be_random]
            (repeated,) = mark_nondeterministic([Case(case.label, case.inputs, actual)], run, bounds, random_outputs)
        comparisons = _compare(replace(case, nondeterministic=repeated.nondeterministic), actual, bounds)

        def mark_rounding(result: Comparison) -> Comparison:
            is_failure = self.tolerance is None and not result.ok
            may_be_rounding = is_failure and may_be_quantization_noise(result, bounds[result.output])
            return replace(result, may_be_rounding=may_be_rounding)

        return Report(tuple(map(mark_rounding, comparisons)))

    def compare_with_model(
        self,
        model: Path | onnx.ModelProto,
        custom_ops: Sequence[FilePath],
        inputs: Values | None,
        dims: Mapping[str, int],
        seed: int,
        temporary_directory: Path,
    ) -> Report:
        graph = reference.read_graph(model)
        bounds, run = self._override_tolerance(compute_output_bounds(graph)), reference.start_session(model, custom_ops)
        _check_names("the model's outputs", bounds.keys(), self.manifest.outputs)
        source = ReferenceModel(model, custom_ops, temporary_directory)
        record = PlanRecord.read(self.directory) if PLAN_FILE in self.manifest.files else None
        planned_values = find_planned_values(source.program, record, self.manifest.mesh) if record else []
        coverage = Coverage(source)
        attention = self.manifest.ragged_attention  # once fused, it gives padding other outputs than the model does
        unpadded_mask = attention.mask if attention and attention.replaces_mask else None
        generator = CaseGenerator(graph, run, dims, seed, unpadded_mask) if inputs is None else None
        if generator:
            cases = self._generate_cases(generator, coverage, planned_values)
        else:
            cases = [Case(_USER_CASE_LABEL, inputs or {}, run(inputs or {}))]
        cases, bodies = mark_nondeterministic(cases, run, bounds, bounds), coverage.bodies
        reached_by = {case.label: coverage.find_reached([case]) for case in cases}
        skipped = tuple(generator.rejected if generator else ())
        failures = (f"Cannot tell which bodies run. {coverage.failure}",) if coverage.failure else ()
        del graph, run, generator, coverage  # the ranks need the memory
        comparisons, rejected = self._run_ranks(cases, bounds)
        cases = [case for case in cases if case.label not in rejected]
        reached = {body for case in cases for body in reached_by[case.label]}
        mismatched = tuple(find_wrong_weights(self.directory, self.manifest.mesh.size, source.program, planned_values))
        report = Report(
            comparisons=tuple(comparisons),
            skipped=skipped,
            unsupported=tuple(rejected),
            reached=tuple(body.path for body in bodies if body in reached),
            unreached=tuple(body.path for body in bodies if body not in reached),
            idle_axes=tuple(find_idle_axes(self.manifest, planned_values, [case.inputs for case in cases])),
            wrong_weights=mismatched,
            has_generated_inputs=inputs is None,
            has_only_zeros=all(is_all_zeros(value) for case in cases for value in case.expected.values()),
            probe_failures=failures,
        )
        failed_labels = {comparison.case for comparison in comparisons if not comparison.ok}
        differing = [case for case in cases if case.label in failed_labels]
        if not differing:
            return report
        try:
            ranks = DirectoryCopy(self.directory, self.manifest, temporary_directory)
            tolerances = {name: bound.tolerance for name, bound in bounds.items()}
            checker = SegmentChecker(source, ranks, self.manifest, planned_values, self.start_ranks, tolerances)
            return diagnose(report, differing, bounds, source, checker.run(differing) if planned_values else None)
        except (AutoParallelError, OSError, ValueError) as error:  # a failed diagnosis must not hide the difference
            cause = format_error(error).splitlines()[0]
            return replace(report, probe_failures=(*failures, f"Cannot compare in segments. {cause}"))

    def _run_ranks(self, cases: Sequence[Case], bounds: Mapping[str, ErrorBound]) -> tuple[list[Comparison], list[str]]:
        """Return the comparisons, and the labels of the cases that violate an assumption of the plan."""
        comparisons, rejected = [], []
        with self.start_ranks(self.directory) as session:
            for case in cases:
                try:
                    comparisons += _compare(case, _create_runner(session)(case.inputs), bounds)
                except AutoParallelError as error:
                    if case.label == _USER_CASE_LABEL:
                        raise
                    if not isinstance(error, AssumptionError):
                        message = f"The ranks fail where the unsplit model runs, at {case.label}:\n{error}"
                        raise AutoParallelError(message) from error
                    rejected.append(case.label)
        return comparisons, rejected

    def _generate_cases(
        self, generator: CaseGenerator, coverage: Coverage, planned_values: Sequence[PlannedValue]
    ) -> list[Case]:
        cases = generator.generate()
        idle_axes = find_idle_axes(self.manifest, planned_values, [case.inputs for case in cases])
        if ranks := max(idle_axes.values(), default=0):
            labels = {case.label for case in cases}
            larger_cases = generator.generate([CaseSizes(ranks + 1, ranks + 2, ranks)])
            cases += [case for case in larger_cases if case.label not in labels]
        return coverage.extend_cases(cases, generator)

    def _override_tolerance(self, bounds: Mapping[str, ErrorBound]) -> Mapping[str, ErrorBound]:
        if self.tolerance is None:
            return bounds
        return {name: replace(bound, tolerance=Tolerance(self.tolerance, "as given")) for name, bound in bounds.items()}


def _create_runner(session: Session) -> Run:
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds)))


def _compare(case: Case, actual: Values, bounds: Mapping[str, ErrorBound]) -> list[Comparison]:
    def compare_output(name: str, tolerance: Tolerance) -> Comparison:
        if name in case.nondeterministic:
            samples = [case.expected[name], *case.nondeterministic[name]]
            return compare_random(case.label, name, actual[name], samples, tolerance)
        return compare(case.label, name, actual[name], case.expected[name], tolerance)

    return [compare_output(name, bound.tolerance) for name, bound in bounds.items()]


def _compute_rank_bounds(directory: FilePath, manifest: Manifest) -> dict[str, ErrorBound]:
    """Return one bound for all outputs. Ranks exchange values, so any op of any rank may be upstream of an output."""
    graphs = (reference.read_graph(Path(directory, get_main_file_name(rank))) for rank in range(manifest.mesh.size))
    bound = compute_common_bound(node for graph in graphs for node in graph.all_nodes())
    return {spec.name: bound for spec in manifest.outputs}


def _check_names(description: str, names: Collection[str], specs: Sequence[IOSpec]) -> None:
    hint = "Are both of one model?"
    if missing := [spec.name for spec in specs if spec.name not in names]:
        raise InputError(f"The directory has the output '{missing[0]}', which is not among {description}.\n{hint}")
    if extra := sorted(set(names) - {spec.name for spec in specs}):
        raise InputError(f"'{extra[0]}' is among {description}, but the directory has no such output.\n{hint}")
