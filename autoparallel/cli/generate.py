"""The `generate` command."""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from autoparallel.cli.options import PATH, add_session_options
from autoparallel.errors import InputError, escape_control_characters

if TYPE_CHECKING:
    from autoparallel.generation import Engine


@click.command()
@click.argument("directory", metavar="DIR", type=PATH)
@click.argument("prompt", required=False)
@click.option("--max-tokens", metavar="N", type=int, help="The maximum length of an answer.")
@click.option("--temperature", metavar="T", type=float, help="0 always chooses the most likely token.  [default: 1]")
@click.option("--top-p", metavar="P", type=float, help="Sample from the most likely tokens that have this probability.")
@click.option("--top-k", metavar="N", type=int, help="Sample from this many of the most likely tokens.")
@click.option("--seed", metavar="N", type=int, help="Makes the answer repeatable.")
@click.option("--system", metavar="TEXT", help="The system message of the chat.")
@click.option("--raw", is_flag=True, help="Continue PROMPT as plain text, without the model's chat template.")
@click.option("--max-length", metavar="N", type=int, help="The maximum number of tokens of prompt and answer.")
@add_session_options
def generate(directory: Path, prompt: str | None, system: str | None, raw: bool, **options: Any) -> None:
    """Generate text with a partitioned language model.

    Without PROMPT, it reads the prompt from stdin, or starts a chat if stdin is a terminal. Ctrl-D ends the chat.
    """
    from autoparallel.generation import Engine
    from autoparallel.generation.sampling_params import parse_sampling_params

    sampling = {name: options.pop(name) for name in ("max_tokens", "temperature", "top_p", "top_k", "seed")}
    parse_sampling_params(sampling)  # before the workers start
    if prompt is None and not sys.stdin.isatty():
        prompt = sys.stdin.read().removesuffix("\n")
    with Engine(directory, max_sequences=1, **options) as engine:
        is_chat = not raw and engine.tokenizer.chat_template is not None
        if system is not None and not is_chat:
            raise InputError("--system needs a chat template, and cannot be combined with --raw.")
        messages = [] if system is None else [{"role": "system", "content": system}]
        while (text := _read_line() if prompt is None else prompt) is not None:
            messages.append({"role": "user", "content": text})
            answer = _print_completion(engine, messages if is_chat else text, sampling)
            messages.append({"role": "assistant", "content": answer})
            if prompt is not None:
                return


def _read_line() -> str | None:
    """Return the next line from the terminal that is not blank, or None at the end of input."""
    try:
        while not (line := input("> ")).strip():
            pass
    except EOFError:
        return None
    return line


def _print_completion(engine: Engine, prompt: Any, sampling: dict[str, Any]) -> str:
    """Stream the completion to stdout, print its speed to stderr, and return its text."""
    texts, times = [], [time.perf_counter()]
    for chunk in engine.stream(prompt, **sampling):
        times.append(time.perf_counter())
        texts.append(chunk.text)
        escaped_text = "\t".join(map(escape_control_characters, chunk.text.split("\t")))
        click.echo(escaped_text if sys.stdout.isatty() else chunk.text, nl=False)
    click.echo()
    report = f"{len(texts)} token(s), the first after {times[1] - times[0]:.2f} s"
    if len(texts) > 1:
        report += f", then {(len(texts) - 1) / (times[-1] - times[1]):.1f} tokens/s"
    click.echo(report, err=True)
    return "".join(texts)
