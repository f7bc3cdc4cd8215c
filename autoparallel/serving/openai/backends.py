"""Opens the models of an output directory, with an engine for a decoder or an embedder for an encoder."""

import warnings
from collections.abc import Generator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from autoparallel.errors import AutoParallelError, InputError
from autoparallel.formats.decoder import describe_decoder
from autoparallel.formats.manifest import Manifest
from autoparallel.generation import Engine
from autoparallel.runtime import Session
from autoparallel.serving.openai.embeddings import Embedder

_CAPACITY_OPTIONS = ("max_sequences", "max_length")
_TEXT_PACKAGES = ("jinja2", "llguidance", "tokenizers")  # the extra `generate`


@dataclass(frozen=True)
class Backends:
    """What answers requests. `engine` and `embedder` are each replaced by the reason if the model has none."""

    sessions: dict[str, Session]  # by the model's name
    engine: Engine | str
    embedder: Embedder | str


@contextmanager
def open_backends(directories: Mapping[str, Path], options: Mapping[str, Any]) -> Generator[Backends]:
    """Start one set of workers for `directories`, which has each model's output directory by name.

    `options` are keyword arguments of `Engine`. Without an engine, a model is still served in a `Session`, unless
    `options` sets the engine's capacity.
    """
    (first_name, directory), *others = directories.items()
    session_options = {name: value for name, value in options.items() if name not in _CAPACITY_OPTIONS}
    text_error = "The directory has several models." if others else _find_text_error(directory)
    with ExitStack() as stack:
        engine: Engine | str = text_error or _find_decoder_error(directory)
        is_decoder = not engine
        if is_decoder:
            engine = _open_engine(directory, options, stack)
        if isinstance(engine, str) and any(options.get(name) for name in _CAPACITY_OPTIONS):
            raise InputError(f"--max-sequences and --max-length cannot be applied. {engine}")
        session = (
            stack.enter_context(Session(directory, **session_options)) if isinstance(engine, str) else engine.session
        )
        if is_decoder and isinstance(engine, str):
            warnings.warn(f"/v1 cannot generate text. {engine}", stacklevel=1)
        sessions = {first_name: session, **{name: session.open(path) for name, path in others}}
        yield Backends(sessions, engine, text_error or _open_embedder(directory, session))


def _find_text_error(directory: Path) -> str:
    """Return why no text can be tokenized, or an empty string."""
    if not (directory / "tokenizer.json").exists():
        return "The model has no tokenizer.json.\nPartition the directory that has the model and its tokenizer."
    if missing := [name for name in _TEXT_PACKAGES if not find_spec(name)]:
        return f"The server lacks the package {missing[0]}.\nInstall the extra 'generate'."
    return ""


def _find_decoder_error(directory: Path) -> str:
    """Return why the model is no decoder, or an empty string."""
    try:
        describe_decoder(Manifest.read(directory, require_files=False))
    except InputError as error:
        return str(error)
    return ""


def _open_engine(directory: Path, options: Mapping[str, Any], stack: ExitStack) -> Engine | str:
    """Return an engine that `stack` closes, or the reason why it cannot start, such as a cache that does not fit."""
    from autoparallel.generation.tokenizer import Tokenizer

    try:
        Tokenizer(directory)  # if it is unreadable, fail before any worker starts
        return stack.enter_context(Engine(directory, **options))
    except AutoParallelError as error:
        return str(error)


def _open_embedder(directory: Path, session: Session) -> Embedder | str:
    try:
        return Embedder(directory, session)
    except InputError as error:
        return str(error)
