"""AsyncNetBarrier, which users may insert into their models."""

from autoparallel.autodiff import ForwardCall, Gradients, SymbolicTensor, differentiates
from autoparallel.formats.communication import BARRIER, DOMAIN
from autoparallel.ops.elementwise import build_identity_rule
from autoparallel.rules.registry import SPMDRule, register_rule

register_rule(SPMDRule(BARRIER, DOMAIN, build_identity_rule, frozenset(["cross_device"]), pairwise=True))


@differentiates(BARRIER, domain=DOMAIN, all_results=True)
def differentiate_barrier(call: ForwardCall, *cotangents: SymbolicTensor | None) -> Gradients:
    return [dy or call.input(index).full_like(0) for index, dy in enumerate(cotangents)]
