"""The options that several commands share."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from autoparallel.errors import escape_control_characters
from autoparallel.runtime import BACKENDS, DEFAULT_TIMEOUT, EXECUTORS

type _Command = Callable[..., None]
type _Option = Callable[[_Command], _Command]

PATH, FILE = click.Path(path_type=Path), click.Path(dir_okay=False, path_type=Path)
POSITIVE, NON_NEGATIVE = click.IntRange(1), click.IntRange(0)
MESH_HELP = "4 (tp=4), 2x2 (dp=2,tp=2), or named axes such as x=2,y=3."


def make_repeated_option(flag: str, name: str, metavar: str, help: str, callback: Any = None) -> _Option:
    """Return the option `flag`, which may be repeated. The parameter `name` gets the values, parsed by `callback`."""
    return click.option(flag, name, multiple=True, metavar=metavar, callback=callback, help=help)


def make_dim_option(help: str) -> _Option:
    return make_repeated_option("--dim", "dims", "NAME=SIZE", help, parse_dims)


def make_count_option(flag: str, help: str, default: int | None = None) -> _Option:
    """Return an option that takes a positive integer."""
    return click.option(flag, metavar="N", type=POSITIVE, default=default, show_default=bool(default), help=help)


def _make_choice_option(flag: str, choices: Sequence[str], default: str | None, help: str | None = None) -> _Option:
    choice_type = click.Choice(choices, case_sensitive=False)
    return click.option(flag, type=choice_type, default=default, show_default=bool(default), help=help)


def _combine_options(*options: _Option) -> _Option:
    def add_options(command: _Command) -> _Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add_options


def parse_dims(context: click.Context, option: click.Parameter, texts: Iterable[str]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for text in texts:
        name, size = _parse_assignment(text, syntax := "NAME=SIZE, such as batch_size=3")
        if not size.isdecimal():
            raise click.BadParameter(f"{text!r} is not {syntax}.")
        if sizes.setdefault(name, int(size)) != int(size):
            raise click.BadParameter(f"{name!r} is given two sizes.")
    return sizes


def parse_workloads(
    context: click.Context, option: click.Parameter, texts: Iterable[str]
) -> list[tuple[float, dict[str, int]]]:
    workloads = []
    for text in texts:
        weighted = re.fullmatch(r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*:(.*)", text)
        weight, dims = weighted.groups() if weighted else ("1", text)
        workloads.append((float(weight), parse_dims(context, option, dims.split(","))))
    return workloads


def parse_ties(context: click.Context, option: click.Parameter, texts: Iterable[str]) -> list[tuple[str, str]]:
    syntax = "OUTPUT=INPUT, such as 'present.*=past_key_values.*'"
    return [_parse_assignment(text, syntax, needs_value=True) for text in texts]


def parse_shards(context: click.Context, option: click.Parameter, texts: Iterable[str]) -> list[tuple[str, str]]:
    return [_parse_assignment(text, "NAME=LAYOUT, such as w1=_,tp") for text in texts]


def parse_roles(context: click.Context, option: click.Parameter, texts: Iterable[str]) -> list[tuple[str, str]]:
    pairs = (_parse_assignment(text, "NAME=ROLE, such as input_ids=batch") for text in texts)
    return [(name, role.lower()) for name, role in pairs]


def parse_provider_options(context: click.Context, option: click.Parameter, texts: Iterable[str]) -> dict[str, str]:
    options: dict[str, str] = {}
    for text in texts:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not key or not equals:
            raise click.BadParameter(f"{text!r} is not KEY=VALUE, such as gpu_mem_limit=8000000000.")
        if options.setdefault(key, value) != value:
            raise click.BadParameter(f"{key!r} is given two values.")
    return options


def _parse_assignment(text: str, syntax: str, needs_value: bool = False) -> tuple[str, str]:
    """Split `text` at its last `=`. `syntax` describes the expected text, for the error message."""
    name, _, value = (part.strip() for part in text.rpartition("="))
    if not name or (needs_value and not value):
        raise click.BadParameter(f"{text!r} is not {syntax}.")
    return name, value


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(escape_control_characters(self.format(record)), err=True)


def _enable_logging(context: click.Context, _: click.Parameter, is_verbose: bool) -> None:
    if is_verbose:
        logger, handler = logging.getLogger("autoparallel"), _StderrHandler()
        context.call_on_close(partial(logger.setLevel, logger.level))
        context.call_on_close(partial(logger.removeHandler, handler))
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)


_BACKEND_HELP = "The backend to plan for. It selects the default passes, and nccl uses the cluster's device links."
_ROLE_HELP = "Declare an input, or a glob, as the batch, a weight or a state.  [default: inferred]"
_TIE_HELP = "Plan for an output that stays on the ranks as the next step's input.  [default: recognized caches]"
_PLAN_HELP = "Search for the cheapest plan, or only propagate the given layouts."
_WORKLOAD_HELP = "One kind of step to plan for, and how often it occurs relative to the others."
_OBJECTIVE_HELP = """Balance pipeline stages by weight bytes (latency) or by time (throughput). It also guides
--devices.  [default: latency; with --train, throughput]"""
add_plan_options = _combine_options(
    click.option("--memory-limit", metavar="SIZE", help="The maximum memory of a rank, such as 8GiB."),
    click.option("--cluster", metavar="FILE", help="The devices and links to plan for: a file or a preset (dgx-h100)."),
    _make_choice_option("--backend", ["mpi", "gloo", "nccl"], "mpi", _BACKEND_HELP),
    make_repeated_option("--shard", "shard", "NAME=LAYOUT", "Fix the layout of a value or a glob.", parse_shards),
    click.option("--shardings", metavar="FILE", type=PATH, help="The same, as a JSON or TOML table."),
    make_repeated_option("--role", "roles", "NAME=ROLE", _ROLE_HELP, parse_roles),
    make_repeated_option("--tie", "ties", "OUTPUT=INPUT", _TIE_HELP, parse_ties),
    _make_choice_option("--plan", ["auto", "propagate"], "auto", _PLAN_HELP),
    make_dim_option("A size to plan for."),
    make_repeated_option("--workload", "workloads", "[WEIGHT:]NAME=SIZE,...", _WORKLOAD_HELP, parse_workloads),
    make_repeated_option("--free-dim", "free_dims", "NAME", "Let the input dims of this name differ."),
    _make_choice_option("--objective", ["latency", "throughput"], None, _OBJECTIVE_HELP),
    make_repeated_option("--cut", "cuts", "NAME", "End a pipeline stage with this value."),
    click.option("--ignore-annotations", is_flag=True, help="Ignore the multi-device annotations in MODEL."),
)

_TRAIN_HELP = "Write a training step for cross-entropy:OUTPUT, causal-lm:OUTPUT, mse:OUTPUT or OUTPUT."
_ZERO_HELP = """Shard across the replicas: 1, the optimizer state; 2, gradients too; 3, weights too.
[default: the lowest that fits]"""
_RECOMPUTE_HELP = "Recompute activations in the backward pass.  [default: if they do not fit]"
add_training_options = _combine_options(
    click.option("--train", metavar="LOSS", help=_TRAIN_HELP),
    _make_choice_option("--optimizer", ["adamw", "sgd"], "adamw"),
    click.option("--momentum", type=float, default=0, help="The momentum of sgd.  [default: none]"),
    make_repeated_option("--trainable", "trainable", "GLOB", "Train only these weights.  [default: the parameters]"),
    make_repeated_option("--freeze", "freeze", "GLOB", "Do not train these weights."),
    make_repeated_option("--parameter", "parameters", "GLOB", "Also train these weights, each as one parameter."),
    make_repeated_option("--untie", "untie", "GLOB", "Train these weights separately for each consumer."),
    click.option("--lora", metavar="RANK", type=POSITIVE, help="Train adapters beside frozen weights."),
    click.option("--lora-alpha", metavar="ALPHA", type=float, help="Scale adapters by ALPHA / RANK.  [default: RANK]"),
    click.option("--zero", metavar="STAGE", type=click.IntRange(0, 3), help=_ZERO_HELP),
    click.option("--recompute/--no-recompute", default=None, help=_RECOMPUTE_HELP),
)

_EXECUTOR_HELP = "One session per rank, or segments with Python between them.  [default: native, where it can run]"
_PROVIDER_HELP = "An execution provider, such as cuda or webgpu, or a plug-in's library.  [default: cpu; cuda for nccl]"
add_verbose_option = click.option(
    "-v", "--verbose", is_flag=True, expose_value=False, callback=_enable_logging, help="Log what the workers do."
)
add_rank_options = _combine_options(
    _make_choice_option("--backend", list(BACKENDS), "mpi", "The communication backend."),
    _make_choice_option("--executor", EXECUTORS, None, _EXECUTOR_HELP),
    make_count_option("--threads", "Compute threads per rank.  [default: cores / ranks]"),
    click.option("--provider", metavar="EP", help=_PROVIDER_HELP),
    make_repeated_option(
        "--provider-option", "provider_options", "KEY=VALUE", "An option of that provider.", parse_provider_options
    ),
    click.option("--custom-ops", metavar="LIB", type=FILE, multiple=True, help="An ONNX Runtime custom-op library."),
    add_verbose_option,
)
add_placement_options = _combine_options(
    click.option("--pin/--no-pin", default=True, help="Pin each rank to its own cores, if there are enough."),
    click.option("--hostfile", metavar="FILE", type=FILE, help="Start the ranks on the hosts of this mpiexec file."),
)
_add_timeout_option = click.option(
    "--timeout", metavar="SECONDS", default=DEFAULT_TIMEOUT, show_default=True, help="Time limit of a step, or inf."
)
add_session_options = _combine_options(add_rank_options, _add_timeout_option, add_placement_options)
