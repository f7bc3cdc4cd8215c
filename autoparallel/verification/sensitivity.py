"""Measures how far rounding noise moves the reference model's outputs. The result does not widen any tolerance."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from autoparallel.errors import InputError
from autoparallel.formats.communication import DOMAIN
from autoparallel.ir import Program
from autoparallel.verification.cases import Case, perturb_last_bit
from autoparallel.verification.comparison import compare
from autoparallel.verification.instrumented_copies import ReferenceModel
from autoparallel.verification.tolerance import DEFAULT

_PERTURBATIONS = (1, -2)  # in units of the last place


def measure_sensitivity(source: ReferenceModel, values: Sequence[ir.Value], cases: Sequence[Case]) -> dict[str, float]:
    """Return the largest error of each output when the last bits of the inputs and of `values` change."""
    copy, value_copies = source.copy()
    dtypes = {value_copies[value]: dtype for value in values if (dtype := source.program.facts.infos[value].dtype)}
    factors = _insert_factors(copy, {value: dtype for value, dtype in dtypes.items() if dtype.is_floating_point()})
    run = source.start(copy)
    max_errors: dict[str, float] = {}
    for case in cases:
        for ulps in _PERTURBATIONS:
            feeds = {name: perturb_last_bit(x) for name, x in case.inputs.items()}
            for (dtype, sign), factor in factors.items():
                unit = dtype.numpy().type(1)
                feeds[factor.name or ""] = np.array(unit + sign * ulps * np.spacing(unit), dtype.numpy())
            with suppress(InputError):
                for name, value in run(feeds).items():
                    error = compare(case.label, name, value, case.expected[name], DEFAULT).error
                    max_errors[name] = max(max_errors.get(name, 0), error or 0)
    return max_errors


def _insert_factors(program: Program, values: dict[ir.Value, ir.DataType]) -> dict[tuple[ir.DataType, int], ir.Value]:
    """Multiply `values` by new inputs, which scale them alternately up and down so that changes do not accumulate."""
    factors: dict[tuple[ir.DataType, int], ir.Value] = {}
    for index, (value, dtype) in enumerate(values.items()):
        sign, uses, producer = (-1) ** index, value.uses(), value.producer()
        assert producer is not None
        factor = factors.setdefault((dtype, sign), ir.val(f"{DOMAIN}/nudge/{dtype.name}/{sign}", dtype, []))
        scaled = ir.val(f"{DOMAIN}/nudged/{index}")
        producer.append(ir.node("Mul", [value, factor], outputs=[scaled], name=scaled.name))
        for consumer, operand in uses:
            consumer.replace_input_with(operand, scaled)
    program.model.graph.inputs.extend(factors.values())
    return factors
