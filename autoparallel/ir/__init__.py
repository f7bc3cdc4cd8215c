"""The intermediate representation: programs, blocks, symbolic shapes and the communication ops."""

from autoparallel.ir.block import Block
from autoparallel.ir.inference import UNKNOWN_SIZE
from autoparallel.ir.loader import load
from autoparallel.ir.op import Op, TensorInfo, Unknown
from autoparallel.ir.program import Program
from autoparallel.ir.schemas import communicates

__all__ = ["UNKNOWN_SIZE", "Block", "Op", "Program", "TensorInfo", "Unknown", "communicates", "load"]
