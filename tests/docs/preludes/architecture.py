from autoparallel.planner.policies import AxisPolicy, Constraints, register_policy
from autoparallel.sharding.roles import AxisRole

__all__ = ["AxisPolicy", "AxisRole", "Constraints", "register_policy"]
