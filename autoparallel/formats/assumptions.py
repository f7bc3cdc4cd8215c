"""Assumptions that shape inference makes about sizes, and the error for inputs that violate one.

An assumption of the main block about the input sizes is stored in the manifest and checked before each step.
Any other is a node in the rank programs, which fails if it runs with sizes that violate the assumption.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from autoparallel.errors import InputError
from autoparallel.sharding import parse_size
from autoparallel.sharding.sizes import evaluate, get_symbols


class AssumptionError(InputError):
    """The sizes of the inputs violate an assumption of the plan."""


@dataclass(frozen=True)
class StoredAssumption:
    excess: str  # a size expression that is positive if the assumption is violated
    text: str  # completes the sentence "The plan assumes ..."

    def check(self, sizes: Mapping[str, int]) -> None:
        """Raise AssumptionError if `sizes`, which maps the input symbols to their values, violate this assumption."""
        excess = parse_size(self.excess)
        if evaluate(excess, sizes) > 0:
            dims = ", ".join(f"{name}={sizes[name]}" for name in sorted(get_symbols(excess)))
            raise build_assumption_error(self.text, f"These inputs ({dims})" if dims else "These inputs")


def build_assumption_error(text: str, subject: str = "These inputs") -> AssumptionError:
    """Return the error for the violated `StoredAssumption` with `text`. `subject` names the inputs."""
    return AssumptionError(
        f"{subject} are rejected: the plan assumes {text}.\n"
        "The unsplit model would give other shapes than those that were planned for. Run it unsplit for such inputs."
    )
