"""Selects the passes that `partition` runs."""

from collections.abc import Iterable, Mapping
from itertools import groupby

from autoparallel.compiler.pass_manager import Pass, PassManager, new_pass
from autoparallel.errors import InputError

_COMMON_PASSES = ("fold_shapes", "split_projections", "remove_dead_nodes", "cancel_collectives")
DEFAULT_PASSES: Mapping[str, tuple[str, ...]] = {
    "mpi": _COMMON_PASSES,  # with MPI, a message costs less than the copies that fusion adds
    "gloo": (*_COMMON_PASSES, "fuse_collectives"),
    "nccl": (*_COMMON_PASSES, "fuse_collectives"),
}


def select_passes(
    backend: str, added: Iterable[str | Pass] = (), removed: Iterable[str] = (), extra_defaults: Iterable[str] = ()
) -> tuple[PassManager, PassManager]:
    """Return the source passes and the rank passes.

    A default pass that is also in `added` uses that instance's options, and runs twice only if another pass is between.
    """
    extra = [new_pass(pass_) if isinstance(pass_, str) else pass_ for pass_ in added]
    disabled = {new_pass(name).name for name in removed}
    requested = {pass_.name: pass_ for pass_ in reversed(extra)}
    if conflicts := disabled.intersection(requested):
        raise InputError(f"the pass {min(conflicts)} is both requested and disabled")
    default_names = (*DEFAULT_PASSES[backend], *extra_defaults)
    defaults = [requested.get(name) or new_pass(name) for name in default_names if name not in disabled]
    source = _drop_repeats(pass_ for pass_ in defaults + extra if pass_.works_on == "source")
    ranks = _drop_repeats(pass_ for pass_ in defaults + extra if pass_.works_on == "ranks")
    PassManager(source + ranks).check()
    return PassManager(source), PassManager(ranks)


def _drop_repeats(passes: Iterable[Pass]) -> list[Pass]:
    """Return `passes` without consecutive duplicates."""
    return [pass_ for pass_, _ in groupby(passes)]
