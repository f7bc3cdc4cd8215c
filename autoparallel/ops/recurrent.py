"""Recurrent layers: `b` is the batch and `d` the direction. The hidden dim is not split, as each step needs it all."""

from collections.abc import Sequence

import onnx_ir as ir

from autoparallel.autodiff import ForwardCall, SymbolicTensor, decomposes
from autoparallel.autodiff.registry import QUANTIZATION, freeze_operands
from autoparallel.ir import Op, TensorInfo, Unknown
from autoparallel.ir.inference import register_shapes
from autoparallel.ir.op import CONTRIB_DOMAIN
from autoparallel.ops.quantized import has_activation_input
from autoparallel.partitioner import DistOpContext, register_dist_op
from autoparallel.rules import Signature, register_spmd_rule, signature
from autoparallel.rules.notation import repeat_notation
from autoparallel.rules.traits import declare_traits
from autoparallel.sharding import Size
from autoparallel.sharding.sizes import product

declare_traits("DynamicQuantizeLSTM", domain=CONTRIB_DOMAIN, rounds_activations=has_activation_input)


_ATTRIBUTES = "activation_alpha activation_beta activations clip direction hidden_size input_forget"


@register_spmd_rule("RNN", "GRU", "LSTM", attributes=f"{_ATTRIBUTES} layout linear_before_reset")
def build_recurrent_rule(op: Op) -> Signature:
    batch_first = op.attributes.get("layout")
    x, y, state = ("b _ _", "b _ d _", "b d _") if batch_first else ("_ b _", "_ d b _", "d b _")
    text = f"{x}, d _ _, d _ _, d _, b, {state}, {state}, d _ -> {y}, {state}, {state}"
    return _build_recurrent_signature(op, text, op.shape()[1 if batch_first else 0])


@register_shapes("DynamicQuantizeLSTM", domain=CONTRIB_DOMAIN)
def infer_quantized_lstm_shapes(op: Op) -> list[TensorInfo]:
    (steps, batch, _), (directions, hidden, _) = op.shape(), op.shape(2)
    state = TensorInfo(op.input().dtype, (directions, batch, hidden))
    return [state._replace(shape=(steps, directions, batch, hidden)), state, state]


freeze_operands("DynamicQuantizeLSTM", domain=CONTRIB_DOMAIN, operands=dict.fromkeys((8, 10), QUANTIZATION))


@register_spmd_rule("DynamicQuantizeLSTM", domain=CONTRIB_DOMAIN, attributes=_ATTRIBUTES)
def build_quantized_lstm_rule(op: Op) -> Signature:
    """Each step quantizes the states of all rows with one range, so the batch is not split."""
    operands = f"_ b _, d _ _, d _ _, d _, b, d b _, d b _, d _, {repeat_notation(range(4), 'd *_')}"
    return _build_recurrent_signature(op, f"{operands} -> _ d b _, d b _, d b _", op.shape()[0], whole="b")


def _build_recurrent_signature(op: Op, text: str, steps: Size, whole: str = "") -> Signature:
    # The direction to which an alpha or beta belongs depends on which activations take one.
    if op.attributes.keys() & {"activation_alpha", "activation_beta"}:
        whole += " d"
    per_step = product(op.shape(1)[1:]) + product(op.shape(2)[1:])
    return signature(op, text, whole=whole, flops=2 * steps * per_step)


@register_dist_op("RNN", "GRU", "LSTM")
@register_dist_op("DynamicQuantizeLSTM", domain=CONTRIB_DOMAIN)
def lower_recurrent(context: DistOpContext) -> Sequence[ir.Value]:
    first, count = context.span("d")
    if count == context.op.shape(1)[0]:
        return context.copy()
    activations = context.op.attributes.get("activations", ())
    half = len(activations) // 2
    local_activations = list(activations[half:] if first else activations[:half])
    return context.copy(direction="reverse" if first else "forward", activations=local_activations or None)


_DEFAULT_ACTIVATIONS = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}


@decomposes("RNN", "GRU", "LSTM")
def decompose_recurrent(call: ForwardCall) -> list[SymbolicTensor]:
    """Emit one Scan per direction."""
    if call.op.attributes.keys() & {"activation_alpha", "activation_beta", "clip"} or call.attribute("input_forget"):
        raise Unknown("clip, input_forget, activation_alpha and activation_beta are not supported")
    directions = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    reverse_flags = directions[call.attribute("direction", "forward")]
    per_direction = [_DirectionEmitter(call, *pair).emit() for pair in enumerate(reverse_flags)]
    sequences, *finals = zip(*per_direction)
    y = call.builder.concat([output.unsqueeze(1) for output in sequences], 1)
    states = [call.builder.concat([output.unsqueeze(0) for output in final], 0) for final in finals]
    if call.attribute("layout"):
        return [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    return [y, *states]


class _DirectionEmitter:
    """Emits the Scan for one direction of an RNN, GRU or LSTM."""

    def __init__(self, call: ForwardCall, direction: int, is_reversed: bool) -> None:
        self._call, self._direction, self._is_reversed = call, direction, is_reversed
        self._op_type, self._hidden = call.op.type, call.input(2).dim(2)
        count = len(_DEFAULT_ACTIVATIONS[self._op_type])
        requested = call.attribute("activations", ())[direction * count :][:count]
        self._activations = [name.capitalize() for name in requested or _DEFAULT_ACTIVATIONS[self._op_type]]
        if unsupported := set(self._activations) - {"Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"}:
            raise Unknown(f"the activation {min(unsupported)} is not supported")
        self._weight, self._recurrent_weight, biases, self._peepholes = map(self._select_direction, (1, 2, 3, 7))
        self._biases = biases.split(0, [biases.dim(0) // 2] * 2) if biases else []

    def _select_direction(self, index: int, axis: int = 0) -> SymbolicTensor | None:
        tensor = self._call.optional_input(index)
        return tensor and tensor.gather(tensor.builder.constant(self._direction), axis)

    def emit(self) -> list[SymbolicTensor]:
        """Return the hidden states of all steps, followed by the final states."""
        call, builder, layout = self._call, self._call.builder, self._call.attribute("layout", 0)
        x = call.input().swapaxes(0, layout)
        assert self._weight is not None
        sequences = [builder.add_all([x @ self._weight.swapaxes(), *self._biases[:1]])]
        if lengths := call.optional_input(4):
            sequences.append(builder.range(x.dim(0)).unsqueeze(1, 2) < lengths.cast(ir.DataType.INT64).unsqueeze(1))
        zeros = builder.full([x.dim(1), self._hidden], 0, x.dtype)
        state_indices = (5, 6) if self._op_type == "LSTM" else (5,)
        state_inputs = [self._select_direction(index, layout) for index in state_indices]
        initial = [state.reshape_as(zeros) if state else zeros for state in state_inputs]
        *final, hidden_states = builder.scan(self._emit_step, initial, sequences, self._is_reversed)
        if lengths:  # for an empty sequence, ONNX Runtime returns zeros instead of the initial states
            final = [state.where((lengths > 0).unsqueeze(1)) for state in final]
        return [hidden_states, *final]

    def _emit_step(self, states: Sequence[SymbolicTensor], slices: Sequence[SymbolicTensor]) -> list[SymbolicTensor]:
        """After the end of its sequence, a row keeps its states and outputs zeros."""
        projected, *masks = slices
        cells = {"RNN": self._emit_rnn_cell, "GRU": self._emit_gru_cell, "LSTM": self._emit_lstm_cell}
        new = cells[self._op_type](projected, states)
        if not masks:
            return [*new, new[0]]
        (is_active,) = masks
        return [*(after.where(is_active, before) for after, before in zip(new, states)), new[0].where(is_active)]

    def _project_hidden(self, h: SymbolicTensor) -> SymbolicTensor:
        return h.op("Gemm", self._recurrent_weight, *self._biases[1:], transB=1)

    def _split_gates(self, packed: SymbolicTensor, count: int) -> list[SymbolicTensor]:
        return packed.split(-1, [self._hidden] * count)

    def _emit_rnn_cell(self, projected: SymbolicTensor, states: Sequence[SymbolicTensor]) -> list[SymbolicTensor]:
        return [(projected + self._project_hidden(states[0])).op(self._activations[0])]

    def _emit_gru_cell(self, projected: SymbolicTensor, states: Sequence[SymbolicTensor]) -> list[SymbolicTensor]:
        (h,), (gate_activation, activation) = states, self._activations
        *input_gates, candidate = self._split_gates(projected, 3)
        *state_gates, recurrent = self._split_gates(self._project_hidden(h), 3)
        update, reset = ((a + b).op(gate_activation) for a, b in zip(input_gates, state_gates))
        is_reset_last = self._call.attribute("linear_before_reset")
        recurrent = reset * recurrent if is_reset_last else self._split_gates(self._project_hidden(reset * h), 3)[2]
        return [(1 - update) * (candidate + recurrent).op(activation) + update * h]

    def _emit_lstm_cell(self, projected: SymbolicTensor, states: Sequence[SymbolicTensor]) -> list[SymbolicTensor]:
        (h, cell), (gate_activation, activation, cell_activation) = states, self._activations
        input_gate, output, forget, candidate = self._split_gates(projected + self._project_hidden(h), 4)
        peepholes = self._split_gates(self._peepholes, 3) if self._peepholes else []
        if peepholes:
            input_gate, forget = input_gate + cell * peepholes[0], forget + cell * peepholes[2]
        cell = forget.op(gate_activation) * cell + input_gate.op(gate_activation) * candidate.op(activation)
        output = output + cell * peepholes[1] if peepholes else output
        return [output.op(gate_activation) * cell.op(cell_activation), cell]
