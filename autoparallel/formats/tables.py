"""Reads the JSON and TOML configuration files that users write."""

import json
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autoparallel.errors import InputError


def read_table(path: Path) -> dict[str, Any]:
    """Return the top-level table of the UTF-8 file `path`, which is JSON or TOML."""
    try:
        text = path.read_text("utf-8-sig")
        if not text.strip():
            raise InputError(f"{path} is empty")
        is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")  # stored files may have any suffix
        table = json.loads(text, object_pairs_hook=_build_table) if is_json else tomllib.loads(text)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"cannot read {path}: it is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path} as {'JSON' if is_json else 'TOML'}: {error}") from None
    if not isinstance(table, dict):
        raise InputError(f"{path} must contain a table of names and values, got {type(table).__name__}")
    return table


def _build_table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return `pairs` as a dict. Raise ValueError if a key has two different values."""
    table: dict[str, Any] = {}
    for key, value in pairs:
        if table.setdefault(key, value) is not value and table[key] != value:
            raise ValueError(f"'{key}' has two values")
    return table


def read_shardings(path: Path) -> dict[str, str]:
    """Return the layouts in `path`, by value name. Nested tables, as TOML parses dotted names, are flattened."""

    def flatten_table(table: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
        for key, value in table.items():
            if isinstance(value, dict):
                yield from flatten_table(value, f"{prefix}{key}.")
            elif isinstance(value, list) and all(isinstance(entry, str) for entry in value):
                yield prefix + key, ",".join(value)
            elif isinstance(value, str):
                yield prefix + key, value
            else:
                raise InputError(f"in {path}, the layout of '{prefix}{key}' is {value!r}; write text such as \"_,tp\"")

    try:
        return _build_table(list(flatten_table(read_table(path), "")))
    except ValueError as error:
        raise InputError(f"in {path}, {error}") from None
