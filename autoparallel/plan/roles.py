"""The roles of a model's values (batch, weight or state), declared or inferred."""

from collections import Counter
from collections.abc import Mapping
from enum import Enum

import onnx_ir as ir

from autoparallel.ir import Program
from autoparallel.sharding import Size
from autoparallel.sharding.sizes import get_symbols, product, symbol


class ValueRole(Enum):
    BATCH = "batch"  # an input whose leading dim is the batch; by default, the leading dim that most inputs share
    WEIGHT = "weight"  # it is sharded, and never goes through a collective; initializers are always weights
    STATE = "state"  # an input that is resident on the ranks between steps, such as a KV cache; see `states.py`


def find_batch_inputs(program: Program, roles: Mapping[ir.Value, ValueRole]) -> list[ir.Value]:
    """Return the inputs declared as BATCH or, if there are none, all that are not weights and have no default."""
    trained = program.training_step.next_values if program.training_step else {}
    inputs = [value for value in program.main_block.inputs if value not in trained]
    declared = [value for value in inputs if roles.get(value) is ValueRole.BATCH]
    required = (value for value in inputs if value.name not in program.defaults)
    return declared or [value for value in required if roles.get(value) is not ValueRole.WEIGHT]


def infer_batch_size(program: Program, roles: Mapping[ir.Value, ValueRole]) -> Size | None:
    """Return the leading dim that most batch inputs share, or None if no batch can have several rows.

    A dim that reaches an output is preferred. That excludes the dims of weights fed as inputs, such as a LoRA's rank.
    """
    if program.training_step:
        return program.training_step.batch_size
    shapes = (program.facts.infos[value].shape for value in find_batch_inputs(program, roles))
    counts = Counter(shape[0] for shape in shapes if shape)
    output_shapes = [shape for value in program.main_block.outputs if (shape := program.facts.infos[value].shape)]
    output_sizes: set[Size] = {symbol(name) for shape in output_shapes for name in get_symbols(product(shape))}
    output_sizes |= {shape[0] for shape in output_shapes}
    counts = Counter({size: count for size, count in counts.items() if size in output_sizes}) or counts
    is_single_row = counts[1] > max((count for size, count in counts.items() if size != 1), default=0)
    if is_single_row:
        return None
    return next((size for size, _ in counts.most_common() if size not in (0, 1)), None)
