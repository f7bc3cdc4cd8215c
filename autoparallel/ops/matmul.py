"""Matrix products and other linear algebra."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from string import ascii_lowercase

import onnx_ir as ir

from autoparallel.autodiff import ForwardCall, Gradients, SymbolicTensor, decomposes, differentiates
from autoparallel.ir import Op, TensorInfo, Unknown
from autoparallel.ir.inference import Assumption, assume_broadcastable, assumes, register_shapes
from autoparallel.ir.op import CONTRIB_DOMAIN
from autoparallel.ops.unary import apply_activation, apply_gelu
from autoparallel.rules import Signature, register_spmd_rule, signature
from autoparallel.rules.traits import QuantizationRole, declare_traits, get_traits
from autoparallel.sharding import Shape, Size
from autoparallel.sharding.sizes import broadcast_shapes, broadcast_sizes

_FUSED_MATMULS = ("FusedMatMul", "TransposeMatMul")
_GEMM_ATTRIBUTES = "alpha beta transA transB"
_ACTIVATION_ATTRIBUTES = "activation activation_alpha activation_beta activation_gamma"


def format_matmul_dims(left_rank: int, right_rank: int) -> tuple[str, str, str]:
    """Return the notation for both inputs and the output. A vector has no `m` or `n`."""
    m = "m" if left_rank > 1 else ""
    n = "n" if right_rank > 1 else ""
    return f"*b {m} k", f"*b k {n}", f"*b {m} {n}"


def format_gemm_dims(op: Op) -> tuple[str, str]:
    return "k m" if op.attributes.get("transA") else "m k", "n k" if op.attributes.get("transB") else "k n"


@register_shapes("MatMul")
def infer_matmul_shapes(op: Op) -> list[Shape]:
    a, b = op.shape(0), op.shape(1)
    return [(*broadcast_shapes([a[:-2], b[:-2]]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))]


@assumes("MatMul", "MatMulInteger")
@assumes("DynamicQuantizeMatMul", "MatMulIntegerToFloat", domain=CONTRIB_DOMAIN)
def get_matmul_assumptions(op: Op) -> Iterator[Assumption]:
    return assume_broadcastable([op.shape(0)[:-2], op.shape(1)[:-2]])


@register_spmd_rule("MatMul")
def build_matmul_rule(op: Op) -> Signature:
    left, right, result = format_matmul_dims(op.rank(0), op.rank(1))
    return signature(op, f"{left}, {right} -> {result}", reduces="k", linear=[[0], [1]], flops=2)


@register_spmd_rule("Gemm", attributes=_GEMM_ATTRIBUTES)
def build_gemm_rule(op: Op) -> Signature:
    left, right = format_gemm_dims(op)
    return signature(op, f"{left}, {right}, m n -> m n", reduces="k", linear=[[0], [1]], addends=[2], flops=2)


def _emit_gemm(a: SymbolicTensor, b: SymbolicTensor, trans_a: bool = False, trans_b: bool = False) -> SymbolicTensor:
    return a.op("Gemm", b, transA=int(trans_a), transB=int(trans_b))


def _compute_matmul_gradients(a: SymbolicTensor, b: SymbolicTensor, dy: SymbolicTensor) -> Sequence[SymbolicTensor]:
    if b.rank == 1:
        da, db = _compute_matmul_gradients(a, b.unsqueeze(1), dy.unsqueeze(-1))
        return da, db.squeeze(-1)
    if a.rank == 1:
        da, db = _compute_matmul_gradients(a.unsqueeze(0), b, dy.unsqueeze(-2))
        return da.squeeze(-2), db
    if b.rank == 2 and b.get_transpose_source():  # a tied embedding: the gradient of its Transpose cancels the swap
        da = _emit_gemm(dy.to_matrix(), b.swapaxes()).reshape_as(a)
        return da, _emit_gemm(dy.to_matrix(), a.to_matrix(), trans_a=True).swapaxes()
    if b.rank == 2:  # avoid transposing the weight, and sum its gradient over all rows inside the Gemm
        da = _emit_gemm(dy.to_matrix(), b, trans_b=True).reshape_as(a)
        return da, _emit_gemm(a.to_matrix(), dy.to_matrix(), trans_a=True)
    return dy @ b.swapaxes(), a.swapaxes() @ dy


@differentiates("MatMul")
def differentiate_matmul(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    return _compute_matmul_gradients(call.input(0), call.input(1), dy)


@differentiates("Gemm")
def differentiate_gemm(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    a, b, scaled = call.input(0), call.input(1), dy * call.attribute("alpha", 1.0)
    trans_a, trans_b = (bool(call.attribute(name)) for name in ("transA", "transB"))
    da = _emit_gemm(b, scaled, trans_b, True) if trans_a else _emit_gemm(scaled, b, False, not trans_b)
    db = _emit_gemm(scaled, a, True, trans_a) if trans_b else _emit_gemm(a, scaled, not trans_a, False)
    return da, db, dy * call.attribute("beta", 1.0)


def _is_fused_to_int8(node: ir.Node) -> bool:
    """Return True if ONNX Runtime fuses the node and its dequantized weight into a MatMulNBits that uses int8."""
    producer = node.inputs[1].producer() if node.inputs[1] else None
    is_dequantized = get_traits(producer).quantization_role is QuantizationRole.DEQUANTIZE
    weight = producer.inputs[0] if producer and is_dequantized else None
    return weight is not None and weight.is_initializer() and not node.attributes.get_int("transB")


declare_traits("MatMul", rounds_activations=_is_fused_to_int8, contracted_size=lambda node, right: (-1, right[-2:][0]))

declare_traits("Gemm", rounds_activations=_is_fused_to_int8)

type Labels = list[str]


def _parse_einsum(op: Op) -> tuple[list[Labels], Labels]:
    """Return the dim labels of each input and of the output. Ellipsis dims are e0, e1, ... from the right."""
    equation = op.attributes.get("equation", "").replace(" ", "")
    left, arrow, right = equation.partition("->")
    terms = left.split(",")
    if len(terms) != len(op.inputs) or not all(re.fullmatch(r"[a-zA-Z]*(\.{3})?[a-zA-Z]*", t) for t in [*terms, right]):
        raise Unknown(f"its equation {equation!r} cannot be parsed")
    ellipsis_ranks = [op.rank(index) - len(term.replace("...", "")) for index, term in enumerate(terms)]
    if not arrow:
        unique = "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
        if unique not in (unique.lower(), unique.upper()):
            raise Unknown("runtimes order an implicit output with both uppercase and lowercase labels differently")
        right = f"...{unique}"

    def expand_labels(term: str, count: int) -> Labels:
        before, ellipsis, after = term.partition("...")
        return [*before, *(f"e{i}" for i in reversed(range(count if ellipsis else 0))), *after]

    return list(map(expand_labels, terms, ellipsis_ranks)), expand_labels(right, max(ellipsis_ranks))


@register_shapes("Einsum")
def infer_einsum_shapes(op: Op) -> list[Shape]:
    operands, result = _parse_einsum(op)
    sizes: dict[str, Size] = {}
    for index, labels in enumerate(operands):
        for label, size in zip(labels, op.shape(index), strict=True):
            sizes[label] = broadcast_sizes(sizes.get(label, 1), size)
    return [tuple(sizes[label] for label in result)]


@assumes("Einsum")
def get_einsum_assumptions(op: Op) -> Iterator[Assumption]:
    operands, result = _parse_einsum(op)
    sizes = [dict(zip(labels, op.shape(index))) for index, labels in enumerate(operands)]
    return assume_broadcastable(tuple(by_label.get(label, 1) for label in result) for by_label in sizes)


@register_spmd_rule("Einsum", attributes="equation")
def build_einsum_rule(op: Op) -> Signature:
    """A label that repeats within one operand selects a diagonal, and is not split."""
    operands, result = _parse_einsum(op)
    text = f"{', '.join(map(' '.join, operands))} -> {' '.join(result)}"
    summed = " ".join(label for labels in operands for label in labels if label not in result)
    linear = [[index] for index in range(len(operands))]
    return signature(op, text, reduces=summed, linear=linear, flops=2 * (len(operands) - 1))


@differentiates("Einsum")
def differentiate_einsum(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    """An input's gradient is the Einsum of `dy` and the other inputs, broadcast along labels that only it has."""
    operands, result = _parse_einsum(call.op)
    if any(len(set(labels)) < len(labels) for labels in operands):
        raise Unknown("an equation that selects a diagonal is not supported")
    letters = dict(zip(dict.fromkeys(chain(*operands)), ascii_lowercase))

    def compute_gradient(index: int) -> SymbolicTensor:
        others = [(labels, call.input(other)) for other, labels in enumerate(operands) if other != index]
        label_lists, terms = zip((result, dy), *others)
        shared = [label for label in operands[index] if label in chain(*label_lists)]
        *left, right = ("".join(map(letters.__getitem__, labels)) for labels in (*label_lists, shared))
        product = call.builder.emit("Einsum", *terms, equation=f"{','.join(left)}->{right}")
        return product.unsqueeze(*(axis for axis, label in enumerate(operands[index]) if label not in shared))

    return list(map(compute_gradient, range(len(operands))))


@register_spmd_rule("Det")
def build_det_rule(op: Op) -> str:
    return "*b _ _ -> *b"


def _get_matmul_permutation(op: Op, index: int, side: str) -> list[int]:
    """Return the permutation that puts FusedMatMul input `index` in the dim order of MatMul. `side` is "A" or "B"."""
    axes = list(range(op.rank(index)))
    if len(axes) < 2:
        raise Unknown(f"input {index} has fewer than 2 dims")
    if op.attributes.get(f"transBatch{side}"):
        axes = [*axes[1:-1], 0, axes[-1]]
    return [*axes[:-2], axes[-1], axes[-2]] if op.attributes.get(f"trans{side}") else axes


def _get_permuted_shape(op: Op, index: int, side: str) -> Shape:
    return tuple(op.shape(index)[axis] for axis in _get_matmul_permutation(op, index, side))


@register_shapes(*_FUSED_MATMULS, "FusedGemm", domain=CONTRIB_DOMAIN)
def infer_fused_matmul_shapes(op: Op) -> list[TensorInfo]:
    (*batch_a, rows, _), (*batch_b, _, columns) = _get_permuted_shape(op, 0, "A"), _get_permuted_shape(op, 1, "B")
    return [TensorInfo(op.input().dtype, (*broadcast_shapes([tuple(batch_a), tuple(batch_b)]), rows, columns))]


@assumes(*_FUSED_MATMULS, domain=CONTRIB_DOMAIN)
def get_fused_matmul_assumptions(op: Op) -> Iterator[Assumption]:
    return assume_broadcastable(tuple(_get_permuted_shape(op, index, side))[:-2] for index, side in enumerate("AB"))


@register_spmd_rule(*_FUSED_MATMULS, domain=CONTRIB_DOMAIN, attributes="alpha transA transB transBatchA transBatchB")
def build_fused_matmul_rule(op: Op) -> Signature:
    batch = [f"b{index}" for index in range(len(op.result_shape()) - 2)]

    def format_operand(index: int, side: str, matrix: str) -> str:
        names = [*batch, *matrix][-op.rank(index) :]
        return " ".join(name for _, name in sorted(zip(_get_matmul_permutation(op, index, side), names)))

    text = f"{format_operand(0, 'A', 'mk')}, {format_operand(1, 'B', 'kn')} -> {' '.join(batch)} m n"
    return signature(op, text, reduces="k", linear=[[0], [1]], flops=2)


@decomposes(*_FUSED_MATMULS, domain=CONTRIB_DOMAIN)
def decompose_fused_matmul(call: ForwardCall) -> list[SymbolicTensor]:
    a, b = (call.input(i).transpose(*_get_matmul_permutation(call.op, i, side)) for i, side in enumerate("AB"))
    return [(a @ b) * call.attribute("alpha", 1.0)]


@register_shapes("GemmFastGelu", domain=CONTRIB_DOMAIN)
def infer_gemm_fast_gelu_shapes(op: Op) -> list[TensorInfo]:
    return [TensorInfo(op.input().dtype, infer_matmul_shapes(op)[0])]


@register_spmd_rule("GemmFastGelu", domain=CONTRIB_DOMAIN)
def build_gemm_fast_gelu_rule(op: Op) -> Signature:
    """`k` is not split, because the activation needs the complete sum."""
    return signature(op, "*m k, k n, n -> *m n", flops=2)


@decomposes("GemmFastGelu", domain=CONTRIB_DOMAIN)
def decompose_gemm_fast_gelu(call: ForwardCall) -> list[SymbolicTensor]:
    return [apply_gelu(call.builder.add_all([call.input(0) @ call.input(1), call.optional_input(2)]), use_tanh=True)]


@register_spmd_rule("FusedGemm", domain=CONTRIB_DOMAIN, attributes=f"{_GEMM_ATTRIBUTES} {_ACTIVATION_ATTRIBUTES}")
def build_fused_gemm_rule(op: Op) -> Signature:
    """`k` is not split, because the activation needs the complete sum."""
    left, right = format_gemm_dims(op)
    return signature(op, f"{left}, {right}, m n -> m n", flops=2)


@decomposes("FusedGemm", domain=CONTRIB_DOMAIN)
def decompose_fused_gemm(call: ForwardCall) -> list[SymbolicTensor]:
    attributes = {name: call.attribute(name) for name in _GEMM_ATTRIBUTES.split()}
    y = call.input(0).op("Gemm", call.input(1), call.optional_input(2), **attributes)
    parameters = [call.attribute("activation_alpha"), call.attribute("activation_beta")]
    return [apply_activation(y, call.attribute("activation"), parameters)]
