"""Registries keyed by op. The built-in ops register first, and a user's entries may then replace theirs."""

from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any

type OpKey = tuple[str, str]
"""A domain and an op type."""


class OpRegistry[Entry]:
    """Maps (domain, op type) to an entry. `kind` is the name of an entry in error messages, such as "rule"."""

    _has_built_in_ops = False

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._entries: dict[OpKey, Entry] = {}

    @staticmethod
    def mark_built_ins_loaded() -> None:
        """Treat all later registrations as a user's, which may replace existing entries."""
        OpRegistry._has_built_in_ops = True

    @property
    def entries(self) -> dict[OpKey, Entry]:
        if not OpRegistry._has_built_in_ops:
            import_module("autoparallel.ops")  # imported on demand, because it depends on this layer
        return self._entries

    def get(self, domain: str, op_type: str) -> Entry | None:
        return self.entries.get((domain, op_type))

    def add(self, domain: str, op_type: str, entry: Entry) -> None:
        entries, key = self.entries, (domain, op_type)
        if key in entries and not OpRegistry._has_built_in_ops:
            raise RuntimeError(f"{op_type} has a second {self._kind} in autoparallel.ops")
        entries[key] = entry

    def add_all(self, domain: str, op_types: Iterable[str], entry: Entry) -> None:
        for op_type in op_types:
            self.add(domain, op_type, entry)

    def make_decorator[F](
        self, domain: str, op_types: Iterable[str], make_entry: Callable[[Any], Entry] = lambda function: function
    ) -> Callable[[F], F]:
        """Return a decorator that adds `make_entry(function)` for each of `op_types`, and returns the function."""

        def register(function: F) -> F:
            self.add_all(domain, op_types, make_entry(function))
            return function

        return register
