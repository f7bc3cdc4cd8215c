"""Rewrites a program into a training step, and applies the passes that save memory."""

import contextlib
import math
import os
from collections.abc import Collection
from dataclasses import replace
from warnings import warn

from autoparallel.compiler.model_loss import find_row_dependency, separate_model_loss
from autoparallel.compiler.pass_manager import PassManager, new_pass
from autoparallel.compiler.training_step import PreparedModel, build_step
from autoparallel.compiler.training_summary import CompiledStep, find_batched_inputs
from autoparallel.completion import DistContext
from autoparallel.errors import InputError, PartitionWarning
from autoparallel.plan import Request
from autoparallel.report.summary import Summary
from autoparallel.sharding.roles import get_stage_count
from autoparallel.sharding.sizes import Expr

RANK_PASSES = ("accumulate_gradients", "bucket_gradients")


def build_training_step(context: DistContext, prepared: PreparedModel, no_passes: Collection[str]) -> CompiledStep:
    """Rewrite `context.program` in place into a training step. The source passes must have run on it."""
    program, forward, options = context.program, context.build_request(), prepared.options
    batch, has_stages = forward.batch, get_stage_count(context.mesh) > 1
    if prepared.loss.kind == "output":
        prepared = separate_model_loss(forward, prepared)
    count, notes, warnings = _count_micro_batches(forward, prepared, has_stages, no_passes)
    is_limited = any(device.memory < math.inf for device, _ in context.cluster.devices)
    # Accumulation keeps reductions from overlapping the backward pass, so a cluster's memory alone does not enable it.
    may_accumulate = count != 1 and (prepared.options.has_memory_limit or has_stages or count is not None)
    may_add = is_limited and may_accumulate and _are_micro_batches_exact(forward, prepared)
    built = build_step(program, prepared, has_stages)
    step = replace(built.step, batch_size=batch, micro_batches=count, may_add_micro_batches=may_add)
    program.training_step = step
    passes = [new_pass("recompute")] if options.recompute else []
    if options.zero or (options.zero is None and is_limited and "zero" not in no_passes):
        passes.append(new_pass("zero", stage=options.zero))
    if conflicts := {pass_.name for pass_ in passes}.intersection(no_passes):
        raise InputError(f"the pass {min(conflicts)} is both requested and disabled")
    PassManager(passes).apply(program)
    step.may_recompute = options.recompute is None and is_limited and "recompute" not in no_passes
    return CompiledStep(prepared, built.weights, (*prepared.notes, *notes), tuple(warnings))


def issue_warnings(summary: Summary) -> None:
    """Issue each note and warning of `summary` as a `PartitionWarning` at the line that called `partition`."""
    internal_files = (os.path.dirname(__file__), contextlib.__file__.removesuffix(".py"))
    for message in (*summary.warnings, *summary.notes):
        warn(message, PartitionWarning, skip_file_prefixes=internal_files)


def _count_micro_batches(
    forward: Request, prepared: PreparedModel, has_stages: bool, no_passes: Collection[str]
) -> tuple[int | None, list[str], list[str]]:
    """Return the micro-batch count, or None if the mesh determines it, and the notes and warnings about it."""
    count = prepared.options.micro_batches
    if count == 1 or (count is None and "accumulate_gradients" in no_passes):
        return 1, [], []
    if "accumulate_gradients" in no_passes:
        raise InputError("micro-batches need the pass accumulate_gradients")
    if prepared.loss.kind == "output":
        return _count_micro_batches_of_model_loss(forward, prepared, has_stages)
    if count is None and not has_stages:
        return None, [], []
    if reason := _find_unbatched_target(forward, prepared.loss.added_input):
        if count:
            raise InputError(f"a step cannot be cut into micro-batches, since {reason}.\nLeave out --micro-batches.")
        return 1, [f"A step has one micro-batch, since {reason}."], []
    if reason := find_row_dependency(forward):
        if count:
            return count, [], [f"Micro-batches may give another loss than the whole batch would, since {reason}."]
        return 1, [f"A step has one micro-batch unless --micro-batches is given, since {reason}."], []
    return count, [], []


def _count_micro_batches_of_model_loss(
    forward: Request, prepared: PreparedModel, has_stages: bool
) -> tuple[int | None, list[str], list[str]]:
    count, reason = prepared.options.micro_batches, prepared.loss.inseparable_reason
    if reason is None:
        return count, [], []
    if count:
        raise InputError(f"the loss cannot be summed over micro-batches, since {reason}.\nLeave out --micro-batches.")
    is_limiting = has_stages or not isinstance(forward.batch, Expr)
    return 1, [f"A step has one micro-batch, since {reason}."] if is_limiting else [], []


def _are_micro_batches_exact(forward: Request, prepared: PreparedModel) -> bool:
    """Return True if the batch is dynamic, and any number of micro-batches gives the gradient of the whole batch."""
    if not isinstance(forward.batch, Expr):
        return False
    if prepared.loss.kind == "output":
        return prepared.loss.inseparable_reason is None
    return not (_find_unbatched_target(forward, prepared.loss.added_input) or find_row_dependency(forward))


def _find_unbatched_target(forward: Request, added_input: str | None) -> str | None:
    """Return why the loss's `added_input` cannot be cut into micro-batches, or None if it can."""
    if added_input and isinstance(forward.batch, Expr) and added_input not in find_batched_inputs(forward, added_input):
        return f"no dim of '{added_input}' is the batch, {forward.batch}"
    return None
