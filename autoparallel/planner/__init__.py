"""The time and memory models, and the search for the cheapest plan."""

from autoparallel.planner.planning import complete, get_plan, plan_from_layouts, plan_mesh, propagate, search_plan

__all__ = ["complete", "get_plan", "plan_from_layouts", "plan_mesh", "propagate", "search_plan"]
