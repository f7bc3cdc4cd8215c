"""Formats blocks as text, one line per node."""

from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from autoparallel.ir.block import Block


def format_type(dtype: ir.DataType | None, shape: Iterable[object] | None) -> str:
    dims = "..." if shape is None else ",".join(str(size).replace(" ", "") for size in shape)
    return f"{'?' if dtype is None else dtype.short_name()}[{dims}]"


def format_block(block: Block, describe: Callable[[ir.Value], str]) -> str:
    """Return `block` as text. `describe` returns the type text of a value. Small constants are printed inline."""

    def format_definition(value: ir.Value) -> str:
        description = describe(value) if value.name else ""
        return f"%{value.name}: {description}" if description else _format_operand(value)

    def iter_lines(block: Block, indent: str) -> Iterator[str]:
        yield f"{indent}{block.name}({', '.join(map(format_definition, block.inputs))}) {{"
        for value in block.graph.initializers.values():
            if _format_literal(value.const_value) is None:
                yield f"{indent}  weight {format_definition(value)}"
        for node in block:
            attributes = [attr for attr in node.attributes.values() if attr.type != ir.AttributeType.GRAPH]
            arguments = ", ".join([*map(_format_operand, node.inputs), *map(_format_attribute, attributes)])
            yield f"{indent}  {', '.join(map(format_definition, node.outputs))} = {node.op_type}({arguments})"
            for body in block.get_bodies(node).values():
                yield from iter_lines(body, indent + "    ")
        yield f"{indent}  return {', '.join(map(_format_operand, block.outputs))}".rstrip()
        yield f"{indent}}}"

    return "\n".join(iter_lines(block, ""))


def _format_operand(value: ir.Value | None) -> str:
    if value is None or not value.name:
        return "_"
    return _format_literal(value.const_value) or f"%{value.name}"


def _format_literal(tensor: ir.TensorProtocol | None) -> str | None:
    if tensor is None or tensor.size > (1 if tensor.dtype.is_floating_point() else 8) or len(tensor.shape) > 1:
        return None
    text = ",".join(map(str, tensor.numpy().flat))
    return f"[{text}]" if len(tensor.shape) else text


def _format_attribute(attribute: ir.Attr) -> str:
    value = attribute.value
    if attribute.type == ir.AttributeType.TENSOR:
        value = _format_literal(value) or format_type(value.dtype, value.shape)
    elif isinstance(value, list | tuple):
        value = f"[{','.join(map(str, value))}]"
    return f"{attribute.name}={value:g}" if isinstance(value, float) else f"{attribute.name}={value}"
