"""Restores the exact plan that `annotate` saved in a model."""

from autoparallel import interchange, planner
from autoparallel.compiler.pass_manager import PassManager
from autoparallel.completion import DistContext
from autoparallel.errors import InputError
from autoparallel.formats.saved_plan import METADATA_KEY, read_saved_plan
from autoparallel.sharding import ProcessMesh


class PlanNotRestoredError(Exception):
    """The saved plan is invalid for this model. The message is shown as a warning."""


def restore_saved_plan(requested: DistContext, source_passes: PassManager) -> DistContext | None:
    """Return a planned context on a copy of the program, or None if no saved plan matches the `requested` options."""
    text = requested.program.model.metadata_props.get(METADATA_KEY)
    has_constraints = any((requested.annotations, requested.roles, requested.cuts, requested.ties))
    has_sizes = requested.dims or requested.workloads or requested.micro_batches
    if text is None or has_constraints or has_sizes or requested.objective != "latency":
        return None
    if requested.mesh.size > requested.cluster.size:
        return None  # the planner reports this error
    try:
        saved = read_saved_plan(text)
        if requested.mesh not in (ProcessMesh(saved.mesh), ProcessMesh(saved.mesh).as_requested):
            return None
        context = interchange.restore_context(saved, requested.program.copy(), requested.cluster)
        source_passes.apply(context.program)
        request = context.build_request()
        plan = planner.plan_from_layouts(request, interchange.restore_layouts(saved, request))
        if not interchange.is_annotated_with(requested.program, plan):
            raise InputError("the annotations or the source passes are not those that it was made with")
    except InputError as error:
        raise PlanNotRestoredError(
            f"The exact plan that is saved in the model cannot be restored: {str(error).splitlines()[0].rstrip('.')}. "
            "The standard annotations apply, and everything else is planned again."
        ) from error
    context.program.model.ir_version = saved.ir_version
    context.plan = plan.with_notes("The plan is the one that the model is annotated with.")
    return context
