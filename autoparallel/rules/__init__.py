"""SPMD rules: their notation and registry, the sharding strategies that they allow, and op traits."""

from autoparallel.rules.factors import FactorKind, Signature
from autoparallel.rules.notation import signature
from autoparallel.rules.registry import SPMDRule, get_signature, get_spmd_rule, register_spmd_rule
from autoparallel.rules.strategy import OperatorDistAttr

__all__ = [
    "FactorKind",
    "OperatorDistAttr",
    "SPMDRule",
    "Signature",
    "get_signature",
    "get_spmd_rule",
    "register_spmd_rule",
    "signature",
]
