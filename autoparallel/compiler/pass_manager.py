"""Passes: optional rewrites of the source program or of the rank programs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cache
from importlib.metadata import EntryPoints, distributions
from typing import Any, ClassVar, Literal

from autoparallel.compiler.parts import Parts
from autoparallel.errors import AutoParallelError, InputError, suggest_name
from autoparallel.ir import Program
from autoparallel.ir.inference.program_inference import find_branch_inputs
from autoparallel.partitioner.program import assign_unique_names

ENTRY_POINTS = "autoparallel.passes"


class Pass(ABC):
    """The base class of passes.

    A source pass rewrites a `Program` before planning, and a rank pass rewrites the `Parts`. Both must keep `pinned`
    values. Set `works_on` to "source" or "ranks". `autoparallel.pass_api` has the constants that passes need.
    """

    name: ClassVar[str] = ""
    works_on: ClassVar[Literal["source", "ranks"]] = "ranks"
    requires: ClassVar[tuple[str, ...]] = ()
    """The passes that must have run before it."""
    keeps_facts: ClassVar[bool] = False
    """Whether a source pass updates `program.facts` itself. Otherwise shape inference runs again."""

    @abstractmethod
    def run(self, target: Any) -> bool:
        """Edit `target` in place.

        A new value needs no unique name. One with a `const_value` becomes an initializer once a node uses it.

        Args:
            target: The `Program` for a source pass, or the `Parts` for a rank pass.

        Returns:
            True if `target` changed.
        """


_PASSES: dict[str, type[Pass]] = {}


def register_pass[PassType: type[Pass]](name: str) -> Callable[[PassType], PassType]:
    """Return a decorator that registers a subclass of `Pass`.

    Args:
        name: The name for `new_pass` and `--pass`. The command finds the pass through an entry point of this name, in
            the group "autoparallel.passes".

    Returns:
        The class decorator.
    """

    def register(pass_type: PassType) -> PassType:
        pass_type.name, _PASSES[name] = name, pass_type
        return pass_type

    return register


@cache
def load_entry_points() -> EntryPoints:
    """Return all entry points. Cached, because finding them reads the metadata of every installed package."""
    return EntryPoints(entry for package in distributions() for entry in package.entry_points)


def new_pass(name: str, **options: Any) -> Pass:
    """Create a registered or installed pass.

    Args:
        name: The name of the pass.
        **options: The arguments of its constructor.

    Returns:
        The new pass.

    Raises:
        InputError: If no pass has this name.
    """
    if name not in _PASSES:
        installed = load_entry_points().select(group=ENTRY_POINTS)
        for entry in installed.select(name=name):
            entry.load()
        if name not in _PASSES:
            raise InputError(f"there is no pass '{name}'. {suggest_name(name, sorted({*_PASSES, *installed.names}))}")
    return _PASSES[name](**options)


class PassManager:
    """Runs passes in order. A pass that cannot run is an error, and is never skipped.

    Args:
        passes: The passes to run.
    """

    def __init__(self, passes: Iterable[Pass]) -> None:
        self.passes = list(passes)

    def check(self, applied: Iterable[str] = ()) -> None:
        """Check that each pass comes after the passes that it requires.

        Args:
            applied: The names of the passes that have already run.

        Raises:
            InputError: If a required pass is missing.
        """
        done = set(applied)
        for pass_ in self.passes:
            if missing := [name for name in pass_.requires if name not in done]:
                raise InputError(f"the pass {pass_.name} requires {missing[0]} to run before it")
            done.add(pass_.name)

    def apply(self, target: Program | Parts) -> bool:
        """Run the passes on `target`, in place.

        Args:
            target: A `Program` for source passes, or `Parts` for rank passes.

        Returns:
            True if any pass changed `target`.

        Raises:
            InputError: If a pass is for the other kind of target, or a pass that it requires is missing.
            AutoParallelError: If a pass removes a pinned value, or makes the ranks disagree on communication.
        """
        level, other = ("source", "rank programs") if isinstance(target, Program) else ("ranks", "source program")
        for pass_ in self.passes:
            if pass_.works_on != level:
                raise InputError(f"the pass {pass_.name} works on the {other}")
        self.check(target.applied_passes)
        changed = False
        for pass_ in self.passes:
            try:
                if isinstance(target, Program):
                    changed |= _run_source_pass(pass_, target)
                else:
                    changed |= _run_rank_pass(pass_, target)
            except AutoParallelError as error:
                raise type(error)(f"after the pass {pass_.name}, {error}") from error
            target.applied_passes.append(pass_.name)
        return changed


def _run_source_pass(pass_: Pass, program: Program) -> bool:
    if not pass_.run(program):
        return False
    program.register_constants()
    # An input's consumers determine the symbols of its dims, so even a pass with `keeps_facts` can invalidate those.
    if not pass_.keeps_facts or find_branch_inputs(program.main_block) != program.facts.branch_inputs:
        program.invalidate_facts()
    if lost := program.pinned.difference(program.values()):
        raise AutoParallelError(f"the annotated value '{min(value.name or '' for value in lost)}' is gone")
    return True


def _run_rank_pass(pass_: Pass, parts: Parts) -> bool:
    if not pass_.run(parts):
        return False
    for program in parts:
        main = program.main_block
        assign_unique_names([main], [*main.inputs, *main.outputs])
    parts.check()
    return True
