"""Decodes stored JSON into typed objects."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

import msgspec

from autoparallel.errors import InputError

type Natural = Annotated[int, msgspec.Meta(ge=0)]


def decode_json[T](text: str | bytes, target_type: type[T]) -> T:
    """Decode `text` as `target_type`, ignoring unknown keys. `json` parses it, because msgspec rejects NaN."""
    return msgspec.convert(json.loads(text), target_type)


def check_format_version(document: Mapping[str, Any], max_version: int, key: str = "format_version") -> int:
    """Return the version in `document[key]`. Raise InputError if it is above `max_version`, ValueError if invalid."""
    version = document.get(key)
    if type(version) is not int or version < 1:
        raise ValueError(f"{key} must be a positive integer, got {version!r:.40}")
    if version > max_version:
        raise InputError(f"it has format version {version}, and this autoparallel reads up to {max_version}")
    return version


@contextmanager
def report_corruption() -> Iterator[None]:
    """Convert a decoding error in the block into an InputError, to which the caller prepends the file name."""
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is damaged: {error}") from error
