"""The `serve` command."""

import os
import re
from pathlib import Path
from typing import Any

import click

from autoparallel.cli.options import PATH, add_session_options, make_count_option
from autoparallel.errors import InputError, build_missing_extra_error, escape_control_characters


@click.command()
@click.argument("directory", metavar="DIR", type=PATH)
@click.option("--name", help="The model's name in URLs.  [default: DIR's name]")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks a free port.")
@click.option("--token", metavar="TOKEN", help="Require this bearer token.  [default: $AUTOPARALLEL_TOKEN]")
@click.option("--max-body", metavar="SIZE", default="64MiB", show_default=True, help="Reject a larger request.")
@make_count_option("--max-queue", "Reject a request while this many are pending.", default=128)
@make_count_option("--max-batch", "Merge waiting requests of one shape into steps of up to this many rows.", default=1)
@make_count_option("--max-sequences", "Generate this many sequences at once.  [default: 8 for each replica]")
@make_count_option("--max-length", "The maximum tokens of prompt and answer.  [default: the model's, at most 8192]")
@add_session_options
def serve(
    directory: Path,
    name: str | None,
    host: str,
    port: int,
    token: str | None,
    max_body: str,
    max_queue: int,
    **options: Any,
) -> None:
    """Serve a partitioned model over HTTP, in the Open Inference Protocol of Triton and KServe.

    A decoder or an encoder with a tokenizer is also served in OpenAI's API, under /v1.

    On SIGTERM or Ctrl-C, the server completes its pending requests and exits.
    """
    from autoparallel.cluster.units import SIZE

    try:
        from autoparallel.serving import app, server
    except ModuleNotFoundError as error:
        raise build_missing_extra_error("serve", "serve", error) from error

    # click's `envvar` would treat an empty variable as unset, and so disable authentication.
    token = os.environ.get("AUTOPARALLEL_TOKEN") if token is None else token
    if token is not None and not re.fullmatch(r"[!-~]+", token := token.strip()):
        raise InputError("The token must be printable ASCII without spaces, and not empty.")
    if not host.strip("[] "):
        raise InputError("--host is empty.\nGive an address, such as 127.0.0.1, or 0.0.0.0 for all.")
    limits = app.Limits(int(SIZE.parse(max_body, "--max-body")), max_queue, token)
    address = host, port
    server.serve(directory, name, address, limits, options, lambda line: click.echo(escape_control_characters(line)))
