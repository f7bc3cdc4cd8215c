"""The `train` command."""

from pathlib import Path
from typing import Any, Literal

import click

from autoparallel.cli.options import FILE, NON_NEGATIVE, PATH, POSITIVE, add_placement_options, add_rank_options
from autoparallel.cli.progress import guard_output
from autoparallel.errors import InputError

DEFAULT_INTERVAL = 100
"""The steps between two checkpoints, and between two evaluations."""
_EXPORT_HELP = "Write the model with its new weights; without .onnx, also the source's config and tokenizer."


@click.command()
@click.argument("directory", metavar="DIR", type=PATH)
@click.option("--data", metavar="DATA.npz", type=FILE, required=True, help="The inputs and the labels, by name.")
@click.option("--steps", metavar="N", type=NON_NEGATIVE, required=True, help="Total steps, resumed ones included.")
@click.option("--learning-rate", metavar="RATE", type=float, required=True, help="The peak of the schedule.")
@click.option("--warmup-steps", metavar="N", type=NON_NEGATIVE, default=0, help="Raise the rate from 0 in N steps.")
@click.option(
    "--schedule",
    type=click.Choice(["constant", "linear", "cosine"]),
    default="constant",
    show_default=True,
    help="How the rate decays to 0 between the warm-up and --steps.",
)
@click.option("--batch-size", metavar="N", type=POSITIVE, help="Rows per step.  [default: all]")
@click.option("--shuffle", is_flag=True, help="Take the rows in a new random order in each epoch.")
@click.option("--seed", metavar="N", type=click.IntRange(0, 2**32 - 1), help="Seed of --shuffle.  [default: 0]")
@click.option("--eval-data", metavar="DATA.npz", type=FILE, help="Report the validation loss of this data.")
@click.option("--eval-every", metavar="N", type=POSITIVE, help="Evaluate every N steps and at the end.  [default: 100]")
@click.option("--weight-decay", type=float, help="[default: 0.01 for adamw, 0 for sgd]")
@click.option("--clip-norm", type=float, help="Scale a larger gradient down to this norm.")
@click.option("--betas", nargs=2, type=float, help="AdamW's moment decay rates.  [default: 0.9 0.999]")
@click.option("--checkpoint", metavar="DIR", type=PATH, help="Save to and resume from DIR.")
@click.option(
    "--checkpoint-every", metavar="N", type=POSITIVE, help="Save every N steps and at the end.  [default: 100]"
)
@click.option("--export", metavar="OUT.onnx", type=PATH, help=_EXPORT_HELP)
@add_rank_options
@click.option("--timeout", metavar="SECONDS", type=float, help="Time limit of a step.  [default: none]")
@add_placement_options
def train(
    directory: Path,
    data: Path,
    steps: int,
    learning_rate: float,
    warmup_steps: int,
    schedule: Literal["constant", "linear", "cosine"],
    batch_size: int | None,
    shuffle: bool,
    seed: int | None,
    eval_data: Path | None,
    eval_every: int | None,
    checkpoint: Path | None,
    checkpoint_every: int | None,
    export: Path | None,
    **options: Any,
) -> None:
    """Train the model in DIR, which `partition --train` wrote. Ctrl-C finishes the step and writes the checkpoint.

    \b
    Example:
      autoparallel train out --data data.npz --steps 500 --learning-rate 1e-4 --batch-size 8 --export tuned.onnx
    """
    from autoparallel.cli.training_loop import TrainingLoop
    from autoparallel.training import Trainer
    from autoparallel.training.run import TrainingRun
    from autoparallel.training.run_state import RunSettings

    if checkpoint_every and not checkpoint:
        raise InputError("--checkpoint-every needs --checkpoint.")
    if eval_every and not eval_data:
        raise InputError("--eval-every needs --eval-data.")
    if seed is not None and not shuffle:
        raise InputError("--seed needs --shuffle.")
    settings = RunSettings(steps, learning_rate, warmup_steps, schedule, batch_size, shuffle, seed or 0)
    require_files = options["hostfile"] is None
    run = TrainingRun(directory, settings, data, eval_data, checkpoint, export, require_files)
    if steps and not checkpoint and not export:
        click.echo("Warning: without --export or --checkpoint, the trained weights are discarded.", err=True)
    save_interval, eval_interval = checkpoint_every or DEFAULT_INTERVAL, eval_every or DEFAULT_INTERVAL
    with guard_output() as stdout, Trainer(directory, checkpoint=checkpoint, **options) as trainer:
        TrainingLoop(trainer, run, stdout, steps, checkpoint, save_interval, eval_interval, export).train()
