"""A read-only dict, for the mappings that candidate plans share."""

from typing import Any, NoReturn


class FrozenDict[Key, Value](dict[Key, Value]):
    """Unlike `MappingProxyType`, it can be deep-copied and pickled, as users do with a `DistContext` or `Parts`."""

    def _reject_mutation(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("a FrozenDict is read-only")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _reject_mutation

    def __reduce__(self) -> tuple[Any, ...]:
        # The items are pickled as state, not as a constructor argument, because they may refer back to this dict.
        return type(self), (), dict(self)

    def __setstate__(self, items: dict[Key, Value]) -> None:
        dict.update(self, items)
