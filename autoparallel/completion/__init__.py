"""`DistContext`, the public interface to a planning request and its plan, and layout propagation."""

from autoparallel.completion.context import DistContext

__all__ = ["DistContext"]
