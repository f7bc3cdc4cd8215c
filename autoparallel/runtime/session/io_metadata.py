"""Describes a partitioned model's global inputs and outputs, as ONNX Runtime describes those of the source model."""

from dataclasses import dataclass

from autoparallel.formats.manifest import IOSpec, Manifest


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str | None
    shape: list[int | str | None]


def build_node_arg(manifest: Manifest, spec: IOSpec) -> NodeArg:
    if spec.dtype is None:
        return NodeArg(spec.name, spec.container, [])
    element_type = {"float32": "float", "float64": "double"}.get(spec.dtype, spec.dtype.replace("_", ""))
    return NodeArg(spec.name, f"tensor({element_type})", manifest.get_declared_shape(spec))
