"""User-facing exceptions and warnings, and helpers that format their messages."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_MAX_LISTED_NAMES = 16


class AutoParallelError(Exception):
    """Base class of all errors that autoparallel raises. The message names the cause and what to do."""


class InputError(AutoParallelError):
    """An argument, input or file is invalid. The caller can correct it."""


class MemoryLimitError(InputError):
    """The predicted peak of a request exceeds the memory limit that the model was partitioned with."""


class RestartError(InputError):
    """The workers cannot restart, for example because the output directory has changed. No request caused this."""


class OperatorError(AutoParallelError):
    """An operator of the model rejected the shapes or values of its inputs during a step."""


class QueueFullError(AutoParallelError):
    """The session's queue already holds the maximum number of pending requests."""


class RankDiedError(AutoParallelError):
    """A worker process has exited or its host is unreachable. The next call restarts the workers."""


class PartitionWarning(UserWarning):
    """A note or warning from the summary of a partitioned training step."""


def get_root_cause(error: BaseException) -> BaseException:
    """Return the innermost exception in the `__cause__` chain of `error`."""
    return get_root_cause(error.__cause__) if error.__cause__ else error


def format_error(error: BaseException) -> str:
    """Return the message of a library's `error` without ONNX Runtime's stack trace, or its type name if it is empty."""
    return str(error).partition("Stacktrace:")[0].strip() or type(error).__name__


@contextmanager
def report_write_error(path: object) -> Iterator[None]:
    """Convert an OSError in the block into an InputError that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def build_missing_extra_error(feature: str, extra: str, cause: ModuleNotFoundError) -> InputError:
    """Return the error for a `feature` whose import failed with `cause`, because `extra` is not installed."""
    return InputError(f"{feature} needs {cause.name}.\nInstall this package with its extra: pip install '.[{extra}]'.")


def suggest_name(name: str, candidates: Iterable[str]) -> str:
    """Return a sentence for the error about an unknown `name`: the closest of `candidates`, or else a list of them."""
    names = list(dict.fromkeys(candidates))
    if matches := difflib.get_close_matches(name, names, 1):
        return f"Did you mean {matches[0]!r}?"
    listed = ", ".join(map(repr, names[:_MAX_LISTED_NAMES])) + (", ..." if len(names) > _MAX_LISTED_NAMES else "")
    return f"Valid names: {listed or 'none'}."


def escape_control_characters(text: str) -> str:
    """Escape the non-printable characters of `text` except newlines, so that model names cannot control a terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)
