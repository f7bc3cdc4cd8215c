"""Free dim names. Input dims with the same name have the same size, unless the name is marked as free."""

import re

import onnx_ir as ir

_PLACEHOLDER = re.compile(r"none|null|nil|nan|n/a|unk|unknown|undefined|any|dyn|dynamic|variable", re.IGNORECASE)
_METADATA_KEY = "ai.autoparallel.free_dim."  # metadata is preserved in copies and in annotated models
_FREE, _SHARED = "1", "0"


def is_placeholder(name: str) -> bool:
    """Return True for names such as `None`, which converters give to every dim of unknown size."""
    return bool(_PLACEHOLDER.fullmatch(name.strip(" <>()[]_?")))


def is_dim_free(model: ir.Model, name: str) -> bool:
    """Return True if each input dim with this `name` has an independent size. Placeholder names are free by default."""
    mark = model.metadata_props.get(_METADATA_KEY + name)
    return is_placeholder(name) if mark is None else mark != _SHARED


def mark_dim_free(model: ir.Model, name: str) -> None:
    model.metadata_props[_METADATA_KEY + name] = _FREE


def mark_dim_shared(model: ir.Model, name: str) -> None:
    """Mark all input dims with this `name` as equal, unless the name is already marked as free."""
    model.metadata_props.setdefault(_METADATA_KEY + name, _SHARED)
