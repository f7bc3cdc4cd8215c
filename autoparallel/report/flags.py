"""Formats shell-quoted `--shard` flags that match exactly the intended values."""

import fnmatch
import glob
import re
import shlex
from collections.abc import Collection, Sequence


def format_shard_flag(targets: Sequence[str], layout: str, names: Collection[str]) -> str | None:
    """Return the flag that gives `layout` to `targets`: one name, or several that differ only in numbers.

    Return None if no printable pattern matches exactly `targets` among all `names`.
    """
    first = targets[0]
    if len(set(targets)) == 1 and first.isprintable() and first == first.strip():
        return _quote_flag(first, layout)
    segments = [re.split(r"([0-9]+)", name) for name in targets]
    pattern = "".join(_escape_glob(variants[0]) if len(set(variants)) == 1 else "*" for variants in zip(*segments))
    if pattern in names or set(filter(re.compile(fnmatch.translate(pattern)).match, names)) != set(targets):
        return None
    return _quote_flag(pattern, layout)


def _escape_glob(text: str) -> str:
    """Use `?` for control characters, which cannot be pasted, and for spaces, which are stripped from a name's ends."""
    return "".join(glob.escape(char) if char.isprintable() and char != " " else "?" for char in text)


def _quote_flag(pattern: str, layout: str) -> str:
    return f"--shard {shlex.quote(f'{pattern}={layout}')}"
