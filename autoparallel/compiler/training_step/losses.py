"""Parses the loss and builds its nodes.

Each loss is a sum times `Coefficient.LOSS_WEIGHT`, so its terms on all ranks and micro-batches add up to the mean.
"""

from collections.abc import Collection
from dataclasses import replace

import onnx_ir as ir

from autoparallel.autodiff import GraphBuilder, SymbolicTensor
from autoparallel.autodiff.registry import get_cotangent_dtype
from autoparallel.compiler.training_step.decoders import find_decoder_input
from autoparallel.compiler.training_step.log_softmax import convert_probabilities_to_logits, stabilize_logarithms
from autoparallel.compiler.training_step.options import LOSS_FORMS
from autoparallel.errors import InputError, suggest_name
from autoparallel.formats.training import IGNORED_LABEL, LossSpec
from autoparallel.ir import Program, TensorInfo
from autoparallel.ir.dims import is_dim_free
from autoparallel.ir.printer import format_type
from autoparallel.sharding import Shape, Size

type LossAndCotangent = tuple[SymbolicTensor, SymbolicTensor]


def parse_loss(text: str, program: Program) -> LossSpec:
    """Return the loss that `text`, such as "mse:y", specifies. Raise InputError if it does not fit `program`."""
    outputs = {value.name or "": program.facts.infos[value] for value in program.main_block.outputs}
    kind, _, name = text.partition(":")
    match kind.strip().lower().replace("_", "-"), name if name in outputs else name.strip():
        case _ if text in outputs:
            loss = LossSpec("output", text)
        case "cross-entropy" | "causal-lm" | "mse", "":
            raise InputError(f"the loss {text!r} names no output.\nGive {kind.strip()}:{next(iter(outputs))}.")
        case ("cross-entropy" | "causal-lm" | "mse") as loss_kind, output:
            loss = LossSpec(loss_kind, output)
        case _ if name and text.strip() not in outputs:
            raise InputError(f"unknown loss {text!r}: expected {LOSS_FORMS}")
        case _:
            loss = LossSpec("output", text.strip())
    if loss.output not in outputs:
        raise InputError(f"the model has no output '{loss.output}'. {suggest_name(loss.output, outputs)}")
    if any(value.name == loss.added_input for value in program.values()):
        raise InputError(
            f"the loss {loss.kind} adds the input '{loss.added_input}', but the model has a value of that name.\n"
            "If it computes its own loss, give that output alone to --train."
        )
    loss = _validate_loss(loss, outputs[loss.output])
    if loss.kind == "cross-entropy" and len(outputs[loss.output].shape or ()) > 2:
        return replace(loss, decoder_input=find_decoder_input(program, loss.classes))
    return loss


def _validate_loss(loss: LossSpec, info: TensorInfo) -> LossSpec:
    """Check that `info`, the output's type, fits `loss`. Return `loss` with its number of classes."""
    description = f"the output '{loss.output}' is {format_type(info.dtype, info.shape)}"
    if info.dtype is None or not info.dtype.is_floating_point() or info.shape is None:
        raise InputError(f"{description}, but a loss needs a float tensor of known rank")
    if loss.kind == "output" and any(size != 1 for size in info.shape):
        raise InputError(f"{description}, not a scalar.\nGive cross-entropy:{loss.output} or mse:{loss.output}.")
    if not loss.has_labels:
        return loss
    if loss.kind == "causal-lm" and len(info.shape) < 3:
        raise InputError(f"{description}, but causal-lm needs logits of shape [batch, positions, classes]")
    if not info.shape or info.shape[-1] == 1:
        raise InputError(f"{description}, but cross-entropy needs at least 2 classes in the last dim")
    return replace(loss, classes=info.shape[-1] if isinstance(info.shape[-1], int) else None)


def add_loss_input(program: Program, loss: LossSpec) -> None:
    """Add the input for the labels or the target. Its dims reuse the names of input dims that are known to be equal."""
    if loss.added_input is None:
        return
    info = program.facts.infos[next(value for value in program.main_block.outputs if value.name == loss.output)]
    assert info.dtype is not None and info.shape is not None
    shape: Shape = info.shape[:-1] if loss.has_labels else info.shape
    dims = [_declare_dim(program, size) or f"{loss.added_input}_{axis}" for axis, size in enumerate(shape)]
    dtype = ir.DataType.INT64 if loss.has_labels else get_cotangent_dtype(info.dtype)
    program.model.graph.inputs.append(ir.val(loss.added_input, dtype, ir.Shape(dims)))
    program.invalidate_facts()


def stabilize_loss(program: Program, loss: LossSpec, trained: Collection[ir.Value]) -> None:
    """Rewrite the forward pass so that the loss is computed from logits, and not from rounded probabilities."""
    if loss.has_labels:
        convert_probabilities_to_logits(program, trained)
    stabilize_logarithms(program, trained)


def _declare_dim(program: Program, size: Size) -> int | str | None:
    """Return the dim to declare for `size`, or None if it is not the size of an input dim.

    If that input dim has no name that can be shared, give it one.
    """
    if isinstance(size, int):
        return size
    if (name := program.facts.declared_names.get(str(size))) is None:
        return None
    value, axis = program.facts.symbol_origins[str(size)]
    assert value.shape is not None
    if str(value.shape[axis]) == name and not is_dim_free(program.model, name):
        return name
    value.shape = ir.Shape([*value.shape[:axis], str(size), *value.shape[axis + 1 :]])
    return str(size)


def build_loss(builder: GraphBuilder, loss: LossSpec, output: ir.Value, scale: SymbolicTensor) -> LossAndCotangent:
    """Return the loss of the model's `output`, as a sum times `scale`, and the cotangent of `output`."""
    result = builder.wrap_value(output)
    result = result.cast(get_cotangent_dtype(result.dtype))
    scale = scale.cast(result.dtype)
    if loss.kind == "output":
        return result.sum() * scale, scale
    expected = next(builder.wrap_value(value) for value in builder.graph.inputs if value.name == loss.added_input)
    if loss.has_labels:  # for causal-lm, the trainer has already shifted the labels
        return _build_cross_entropy(result, expected.reshape(*result.dims[:-1], 1), scale)
    error = result - expected.reshape_as(result)
    return (error * error).sum() * scale, error * (scale * 2)


def _build_cross_entropy(logits: SymbolicTensor, labels: SymbolicTensor, scale: SymbolicTensor) -> LossAndCotangent:
    """Return the loss and cotangent, in a form that communicates three numbers per label if classes are sharded."""
    is_ignored = labels.equals(IGNORED_LABEL)
    labels, weights = labels.masked_fill(is_ignored), scale.masked_fill(is_ignored)
    shifted = logits - logits.reduce("Max", [-1])
    label_logits = shifted.op("GatherElements", labels, axis=-1)
    exponentials = shifted.op("Exp")
    total = exponentials.sum([-1])
    loss = (total.op("Log") - label_logits).masked_fill(is_ignored).sum() * scale
    scaled_softmax = exponentials * (weights / total)
    return loss, scaled_softmax.op("ScatterElements", labels, -weights, axis=-1, reduction="add")
