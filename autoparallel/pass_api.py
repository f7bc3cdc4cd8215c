"""The constants and types that a pass needs in addition to the names in `autoparallel.__all__`.

The passes that ship with the project import nothing else, so a pass in another package can do whatever they do.

Communication ops:
    DOMAIN: The ONNX domain of the collectives, Send, Recv and the barrier.
    BARRIER: The op type of the barrier. No pass moves a node across it.

Keys in `metadata_props`:
    WIRE_TYPE: On a collective, the name of the ONNX type that it sends on all providers.
    ROUNDING: On a Cast to float16, a `Rounding`.
    REPLACES_MASK: On an attention op that takes row lengths, "true" if the source model applies a mask instead.
    SECTION: On a source node of a training step, its `Phase`. A node without it belongs to the forward pass.
    ANCHOR: On a source node after the forward pass, the name of a forward result whose pipeline stage it shares.
    ACCUMULATORS_KEY: On a rank's main model, a JSON object that maps each accumulator input to its updated output.

Types of the objects that a pass receives:
    Facts, Op: `Program.facts`, and the elements of its `ops`.
    Signature, FactorKind: The result of `SPMDRule.signature`, and the kinds of its factors.
    RankProgram: The elements of `Parts`.
    TrainingStepInfo, TrainableParameter: `Program.training_step`, and the elements of its `parameters`.

Messages:
    describe_node: Returns the text that identifies a node.

Symbolic sizes:
    Size: An element of a shape in `Facts`: an integer, or a polynomial that supports `+`, `-` and `*`.
    symbol, get_symbols, substitute, exact_quotient, is_at_most: Create, inspect, divide and compare sizes.
"""

from autoparallel.formats.communication import BARRIER, DOMAIN, SECTION
from autoparallel.formats.metadata import REPLACES_MASK, ROUNDING, WIRE_TYPE, Rounding
from autoparallel.formats.training import ACCUMULATORS_KEY, Phase
from autoparallel.ir import Op
from autoparallel.ir.block import describe_node
from autoparallel.ir.inference import Facts
from autoparallel.ir.training_step import ANCHOR, TrainableParameter, TrainingStepInfo, get_phase
from autoparallel.partitioner import RankProgram
from autoparallel.rules import FactorKind, Signature
from autoparallel.sharding.sizes import Size, exact_quotient, get_symbols, is_at_most, substitute, symbol

SLICE_ORIGIN = "autoparallel.piece_of"
"""The key in the `meta` of a slice that a pass took of a weight: the weight's name, the axis, start and stop."""

__all__ = [
    "ACCUMULATORS_KEY",
    "ANCHOR",
    "BARRIER",
    "DOMAIN",
    "REPLACES_MASK",
    "ROUNDING",
    "SECTION",
    "SLICE_ORIGIN",
    "WIRE_TYPE",
    "FactorKind",
    "Facts",
    "Op",
    "Phase",
    "RankProgram",
    "Rounding",
    "Signature",
    "Size",
    "TrainableParameter",
    "TrainingStepInfo",
    "describe_node",
    "exact_quotient",
    "get_phase",
    "get_symbols",
    "is_at_most",
    "substitute",
    "symbol",
]
