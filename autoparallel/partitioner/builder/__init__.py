"""`Builder`, which writes the nodes of one rank's program."""

from autoparallel.partitioner.builder.rank import Builder

__all__ = ["Builder"]
