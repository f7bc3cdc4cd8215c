"""The partitioner, which converts a plan into one program per rank."""

from autoparallel.partitioner.context import DistOpContext, register_dist_op
from autoparallel.partitioner.partitioner import Partitioner
from autoparallel.partitioner.program import RankProgram

__all__ = ["DistOpContext", "Partitioner", "RankProgram", "register_dist_op"]
