"""The planner's data types: `Request`, `PlanGraph` and `Plan`. They are immutable, so candidate plans share them."""

from autoparallel.plan.graph import Endpoint, NodeKind, PlanGraph, PlanNode, Slot, Tensor
from autoparallel.plan.plan import Plan
from autoparallel.plan.request import Request
from autoparallel.plan.sharded import ShardedGraph

__all__ = ["Endpoint", "NodeKind", "Plan", "PlanGraph", "PlanNode", "Request", "ShardedGraph", "Slot", "Tensor"]
