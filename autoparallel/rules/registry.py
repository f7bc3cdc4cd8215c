"""The registry of SPMD rules, keyed by domain and op type."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from autoparallel.errors import InputError
from autoparallel.ir import Op, TensorInfo, Unknown
from autoparallel.ir.inference import infer_op, register_shapes
from autoparallel.ir.inference.registry import ShapeFunction
from autoparallel.ir.op import get_attribute_items
from autoparallel.ir.op_schemas import find_unsupported_attribute
from autoparallel.ir.registry import OpRegistry
from autoparallel.rules.factors import Signature
from autoparallel.rules.inference import infer_strategy
from autoparallel.rules.notation import signature
from autoparallel.sharding import DistTensorSpec, TensorDistAttr

type RuleFunction = Callable[[Op], Signature | str]
type Specs = list[DistTensorSpec | None]
type _Operands = Sequence[DistTensorSpec | None]
DEFAULT_OPSET = 21


@dataclass(frozen=True)
class SPMDRule:
    """The sharding rule of one op type. Forward and backward layout inference both follow from it.

    Attributes:
        op_type: The ONNX op type.
        domain: The ONNX domain, or `""` for the standard one.
        describe: The function that returns the signature of an op, or its notation.
        attributes: The names of the attributes that the rule supports.
        pairwise: Whether input i and output i form an independent op. `describe` then receives one such pair.
    """

    op_type: str
    domain: str
    describe: RuleFunction
    attributes: frozenset[str]
    pairwise: bool = False

    def signature(self, op: Op) -> Signature:
        """Apply the rule to one op.

        Args:
            op: The op, with its attributes and global shapes.

        Returns:
            The signature of `op`. If the rule does not support `op`, a replicated signature that records the reason.
        """
        try:
            if name := find_unsupported_attribute(op, self.attributes):
                raise Unknown(f"its rule does not support the attribute {name}")
            described = self.describe(op)
            return signature(op, described) if isinstance(described, str) else described
        except Unknown as reason:
            return Signature.replicated(op, str(reason))

    def infer_forward(
        self,
        inputs: Sequence[DistTensorSpec | None],
        attributes: Mapping[str, Any] | None = None,
        *,
        outputs: int | None = None,
        opset: int = DEFAULT_OPSET,
    ) -> tuple[Specs, Specs]:
        """Infer the layouts of all inputs and outputs from the layouts of some inputs.

        Args:
            inputs: The spec of each input, or None for an omitted one. At least one must have a `dist_attr`.
            attributes: The op's attributes.
            outputs: The number of outputs. The default is 1, or one per input for a pairwise rule.
            opset: The opset version of the op's domain.

        Returns:
            The specs that the op requires of its inputs, and the specs of its outputs.

        Raises:
            InputError: If no input has a layout.
        """
        output_count = outputs or (len(inputs) if self.pairwise else 1)
        return self._infer(inputs, [None] * output_count, attributes, opset, backward=False)

    def infer_backward(
        self,
        inputs: Sequence[DistTensorSpec | None],
        outputs: Sequence[DistTensorSpec],
        attributes: Mapping[str, Any] | None = None,
        *,
        opset: int = DEFAULT_OPSET,
    ) -> tuple[Specs, Specs]:
        """Infer the layouts of all inputs and outputs from the layouts of the outputs.

        Args:
            inputs: The spec of each input, or None for an omitted one. Their layouts are ignored.
            outputs: The spec of each output. At least one must have a `dist_attr`.
            attributes: The op's attributes.
            opset: The opset version of the op's domain.

        Returns:
            The specs that the op requires of its inputs, and the specs of its outputs.

        Raises:
            InputError: If no output has a layout.
        """
        return self._infer(inputs, outputs, attributes, opset, backward=True)

    def _infer(
        self, inputs: _Operands, outputs: _Operands, attributes: Mapping[str, Any] | None, opset: int, backward: bool
    ) -> tuple[Specs, Specs]:
        if self.pairwise and len(inputs) > 1:
            pairs = [self._infer([a], [b], attributes, opset, backward) for a, b in zip(inputs, outputs)]
            return [input_spec for (input_spec,), _ in pairs], [output_spec for _, (output_spec,) in pairs]
        items = get_attribute_items(ir.node(self.op_type, [], attributes or {}))
        input_infos = tuple(map(_to_tensor_info, inputs))
        op = Op(self.op_type, self.domain, opset, items, input_infos, (TensorInfo(),) * len(outputs))
        op = replace(op, outputs=tuple(_to_tensor_info(spec) or info for spec, info in zip(outputs, infer_op(op))))
        source_specs = enumerate(outputs, len(inputs)) if backward else enumerate(inputs)
        layouts = {index: spec.dist_attr for index, spec in source_specs if spec and spec.dist_attr}
        if not layouts:
            side = "output" if backward else "input"
            raise InputError(f"At least one {side} of {self.op_type} must have a dist_attr, but none has.")
        mesh = next(iter(layouts.values())).mesh
        strategy = infer_strategy(self.signature(op), mesh, layouts).with_input_partials(layouts)
        specs = list(map(_to_spec, op.inputs + op.outputs, strategy.tensors))
        return specs[: len(inputs)], specs[len(inputs) :]


def _to_spec(info: TensorInfo | None, attr: TensorDistAttr | None) -> DistTensorSpec | None:
    if info is None or not info.dtype or info.shape is None:
        return None
    return DistTensorSpec(info.shape, attr, info.dtype.numpy().name, info.contents)


def _to_tensor_info(spec: DistTensorSpec | None) -> TensorInfo | None:
    if spec is None:
        return None
    dtype = ir.DataType.from_numpy(np.dtype(spec.dtype))
    if spec.contents and dtype.is_floating_point():  # contents are integers, and the dtype was left at its default
        dtype = ir.DataType.INT64
    return TensorInfo(dtype, spec.shape, spec.contents)


_RULES = OpRegistry[SPMDRule]("rule")
_UNSUPPORTED_REASONS = OpRegistry[str]("unsupported reason")


def register_spmd_rule(
    *op_types: str, domain: str = "", attributes: str = "", shapes: ShapeFunction | None = None
) -> Callable[[RuleFunction], RuleFunction]:
    """Return a decorator that registers a rule function, which maps an op to its signature or to its notation.

    Args:
        *op_types: The op types to which the rule applies. It replaces any built-in rule for them.
        domain: The ONNX domain of the op types.
        attributes: The space-separated names of the attributes that the rule supports. A node with any other
            attribute at a non-default value runs replicated.
        shapes: A function that returns the `TensorInfo` of each output. It is required for an op that ONNX does not
            know.

    Returns:
        A decorator that returns the rule function unchanged.
    """

    def register(describe: RuleFunction) -> RuleFunction:
        for op_type in op_types:
            register_rule(SPMDRule(op_type, domain, describe, frozenset(attributes.split())))
        if shapes:
            register_shapes(*op_types, domain=domain)(shapes)
        return describe

    return register


def register_rule(rule: SPMDRule) -> None:
    _RULES.add(rule.domain, rule.op_type, rule)


def get_spmd_rule(op_type: str, domain: str = "") -> SPMDRule | None:
    """Look up the rule of an op type.

    Args:
        op_type: The ONNX op type.
        domain: The ONNX domain, or `""` for the standard one.

    Returns:
        The registered rule, or None if there is none.
    """
    return _RULES.get(domain, op_type)


def list_spmd_rules() -> list[SPMDRule]:
    return list(_RULES.entries.values())


def register_unsupported_reason(op_type: str, domain: str, reason: str) -> None:
    """Record why an op type has no rule. The summary and docs/operators.md show `reason`."""
    _UNSUPPORTED_REASONS.add(domain, op_type, reason)


def get_unsupported_reason(op_type: str, domain: str = "") -> str | None:
    return _UNSUPPORTED_REASONS.get(domain, op_type)


def get_signature(op: Op) -> Signature:
    """Return the signature of `op`. Without a rule it is replicated, and records the reason."""
    if rule := get_spmd_rule(op.type, op.domain):
        return rule.signature(op)
    return Signature.replicated(op, get_unsupported_reason(op.type, op.domain) or "it has no rule")
