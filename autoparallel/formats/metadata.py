"""The `metadata_props` keys in which the compiler records what a rank must know about its program.

Names of nodes and values carry no meaning, because a source model may use any name.
"""

from enum import StrEnum

PROGRAM_VERSION = "autoparallel.format_version"
"""On a stored rank program: the manifest's `format_version` when it was written. It is absent before version 3."""
ROUNDING = "autoparallel.rounding"
"""On a Cast that the compiler has added: a `Rounding`. A Cast without it behaves as in the source model."""
WIRE_TYPE = "autoparallel.wire_type"
"""On every member's node of a compressed collective or message: the ONNX name of the type that it sends on all
providers. Without it, the declared type is sent, and float16 as float32 if any rank is on the CPU."""
ASSUMPTION = "autoparallel.assumption"
"""On a node that fails if an assumption about sizes is violated: the `text` of that `StoredAssumption`."""
PARTIAL = "autoparallel.partial"
"""On a float16 input or output of a body that holds one term of a pending reduction. Its value is "true"."""
REPLACES_MASK = "autoparallel.replaces_mask"
"""On an attention op that takes row lengths, if the source model applies a mask instead. Its value is "true"."""


class Rounding(StrEnum):
    """Whether a Cast to float16 rounds its operand in a program that computes float16 as float32."""

    ALWAYS = "always"  # a compressed collective's operand, or a weight that is cast from its master copy
    NEVER = "never"  # it only restores the type of a result that was computed in a wider one
