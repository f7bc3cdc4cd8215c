"""Loads the models of an output directory on one set of ranks, and serves them with uvicorn until a signal arrives."""

import ipaddress
import signal
import socket
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from autoparallel.errors import InputError
from autoparallel.formats.models import find_model_directories
from autoparallel.serving.app import Limits, build_application
from autoparallel.serving.connections import HttpServer
from autoparallel.serving.openai.backends import open_backends
from autoparallel.serving.openai.routes import build_routes


def serve(
    directory: Path,
    name: str | None,
    address: tuple[str, int],
    limits: Limits,
    session_options: Mapping[str, Any],
    announce: Callable[[str], None],
) -> None:
    """Serve the models in `directory` until SIGTERM or SIGINT.

    Args:
        directory: An output directory with one or several models.
        name: The model's name in URLs, if there is one model. By default it is the name of `directory`.
        address: The host and port to listen on.
        limits: The limits on requests, and the bearer token.
        session_options: Keyword arguments for `Session`, and the `max_sequences` and `max_length` of `Engine`.
        announce: Called with a line that states the URL, once the models are loaded.
    """
    directories = _get_model_directories(directory, name)
    # Cancelled requests stay in the session's queue until their step ends, so that queue needs spare capacity.
    options = {**session_options, "max_queue": 2 * limits.max_pending_count + 1}
    with open_listener(*address) as listener, open_backends(directories, options) as backends:
        sessions = backends.sessions
        # A restart loses only the engine's cache, which it computes again.
        next(iter(sessions.values())).executor.aborts_cancelled_jobs = True
        host, port = listener.getsockname()[:2]
        if not limits.token and not ipaddress.ip_address(host).is_loopback:
            warnings.warn(f"Anyone who reaches {host} can run the model. Require a token with --token.", stacklevel=1)
        application = build_application(sessions, limits, partial(build_routes, backends))
        server = HttpServer(application, limits.timeouts, limits.max_pending_count)
        # uvicorn finishes its requests, and then raises the signal again.
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, server.handle_exit)
        announce(f"Serving {', '.join(sessions)} on http://{f'[{host}]' if ':' in host else host}:{port}")
        server.run([listener])


def _get_model_directories(directory: Path, name: str | None) -> dict[str, Path]:
    directories = find_model_directories(directory)
    if len(directories) > 1:
        if name is not None:
            raise InputError(f"{directory} holds several models, which keep their names.\nLeave --name out.")
        return directories
    name = directory.resolve().name if name is None else name
    if not name or "/" in name:
        raise InputError(f"A model's name is part of a URL, and cannot be {name!r}.\nGive another with --name.")
    return {name: directory}


def open_listener(host: str, port: int) -> socket.socket:
    """Return a listening socket, whose options connections inherit. Open it before the slow loading of models."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host.strip("[] "), port), family=family, backlog=socket.SOMAXCONN)
    except (OSError, TypeError, UnicodeError) as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error}.\nGive another --host or --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
