"""Pipeline stages. They are cut after the layouts are planned, so they balance the actual load of each rank.

`dataflow` selects the nodes that run on exactly one stage, `order` sorts them, `cuts` and `balance` cut that order, and
`stages` assigns the other nodes to the stages of their consumers. `rows` and `micro_batches` split a step's batch.
"""

from autoparallel.planner.pipeline.balance import Capacity
from autoparallel.planner.pipeline.micro_batches import MicroBatcher
from autoparallel.planner.pipeline.stages import cut_stages, list_notes

__all__ = ["Capacity", "MicroBatcher", "cut_stages", "list_notes"]
