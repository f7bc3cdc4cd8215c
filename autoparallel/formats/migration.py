"""Upgrades the manifest of an earlier release in memory, so that no other module handles its missing keys.

`onnx_graph/migration.py` does the same for the rank programs.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from autoparallel.errors import InputError
from autoparallel.formats.concurrency import Concurrency
from autoparallel.formats.json_decoding import decode_json, report_corruption
from autoparallel.formats.states import find_named_caches

if TYPE_CHECKING:
    from autoparallel.formats.manifest import Manifest

_NOT_ANALYZED = "an earlier release wrote this directory and did not check that; partition the model again"


@dataclass(frozen=True)
class _Columns:
    name: list[str]
    type: list[str] | None = None


@dataclass(frozen=True)
class _PlanTables:
    ops: _Columns
    tensors: _Columns


def migrate_manifest(manifest: Manifest, document: dict[str, Any], read_plan: Callable[[], bytes] | None) -> Manifest:
    """Return `manifest` with a value for each key that its release did not write.

    Keys were also added within a format version, so each step tests for its key rather than for the version.

    Args:
        manifest: The decoded manifest, which has default values for the missing keys.
        document: The JSON object from which it was decoded.
        read_plan: Returns the content of `plan.json`. None if the output has no such file.
    """
    if "concurrency" not in document:
        leading_dims = (spec.shape[0] for spec in manifest.inputs if spec.shape)
        batch = next((dim for dim in leading_dims if isinstance(dim, str)), None)
        manifest = replace(manifest, concurrency=Concurrency(batch, _NOT_ANALYZED, obstacles=(_NOT_ANALYZED,)))
    if manifest.description.initializer_names is None and read_plan:
        manifest = _recover_from_plan(manifest, read_plan)
    if "states" not in document:
        manifest = manifest.record_states(find_named_caches(manifest))  # the source graph is not available
    training = manifest.training
    if training and training.loss.kind == "output" and not (training.loss.partial or training.loss.inseparable_reason):
        loss = replace(training.loss, inseparable_reason=_NOT_ANALYZED)
        manifest = replace(manifest, training=replace(training, loss=loss))
    return manifest


def _recover_from_plan(manifest: Manifest, read_plan: Callable[[], bytes]) -> Manifest:
    """Derive `initializer_names` and `has_undescribed_attention` from the plan, which lists all initializers."""
    try:
        with report_corruption():
            plan = decode_json(read_plan(), _PlanTables)
    except OSError, InputError:  # a remote host needs no plan, and the check of the files reports a damaged one
        return replace(manifest, has_undescribed_attention=True)
    return replace(
        manifest,
        description=replace(manifest.description, initializer_names=tuple(filter(None, plan.tensors.name))),
        has_undescribed_attention="GroupQueryAttention" in (plan.ops.type or ()),
    )
