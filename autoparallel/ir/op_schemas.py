"""Queries on the op schemas of ONNX and ONNX Runtime."""

import os
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import onnx
from onnx import AttributeProto, helper

from autoparallel.ir.op import CONTRIB_DOMAIN, Op


def import_onnxruntime() -> ModuleType:
    """Import ONNX Runtime on demand, because planning seldom needs it."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # telemetry leaks a temporary file and uses the network
    return import_module("onnxruntime")


@cache
def get_contrib_schemas() -> Mapping[str, Any]:
    """Return the schemas of ONNX Runtime's contrib ops, by op type."""
    schemas = import_onnxruntime().capi._pybind_state.get_all_operator_schema()
    return {schema.name: schema for schema in schemas if schema.domain == CONTRIB_DOMAIN}


def find_unsupported_attribute(op: Op, supported: frozenset[str]) -> str | None:
    """Return the first attribute of `op` that is not in `supported` and has a non-default value, or None."""
    return min((name for name in op.attributes.keys() - supported if not _has_default_value(op, name)), default=None)


def _has_default_value(op: Op, attribute: str) -> bool:
    """Return True if `attribute` of `op` has the default value of its schema."""
    default = _get_default(op, attribute)
    if default is None or not default.type:
        return False
    value = helper.get_attribute_value(default)
    expected = value.decode() if isinstance(value, bytes) else tuple(value) if isinstance(value, list) else value
    return bool(op.attributes[attribute] == expected)


def _get_default(op: Op, attribute: str) -> AttributeProto | None:
    if op.domain == CONTRIB_DOMAIN and op.type in get_contrib_schemas():
        declared = get_contrib_schemas()[op.type].attributes.get(attribute)
        stored: AttributeProto = AttributeProto.FromString(declared._default_value if declared else b"")
        return stored
    if onnx.defs.has(op.type, op.opset, op.domain):
        standard = onnx.defs.get_schema(op.type, op.opset, op.domain).attributes.get(attribute)
        return standard.default_value if standard else None
    return None
