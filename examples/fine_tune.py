"""Fine-tunes DistilGPT-2 on this project's docs, on three meshes, and compares each loss curve with PyTorch's.

A fourth run resumes from a checkpoint on another mesh. After each run, stock ONNX Runtime evaluates the export.
It needs the extra `optimum`, and the directory that `scripts/fetch_models.py distilgpt2` exports.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import autoparallel as ap

DOCS = Path(__file__).resolve().parents[1] / "docs"
MESHES = ("dp=2", "tp=2", "pp=2")
BATCH_SIZE, SEQUENCE_LENGTH, STEP_COUNT, LEARNING_RATE = 4, 32, 50, 5e-5
TOLERANCE = 1e-3

type Batch = dict[str, np.ndarray]


def sample_batches(token_ids: list[int], count: int) -> list[Batch]:
    """Return `count` batches of random passages. The labels equal the ids, since `causal-lm` shifts them."""
    starts = np.random.default_rng(0).integers(len(token_ids) - SEQUENCE_LENGTH, size=(count, BATCH_SIZE, 1))
    passages = np.array(token_ids)[starts + np.arange(SEQUENCE_LENGTH)]
    common_inputs = {
        "attention_mask": np.ones((BATCH_SIZE, SEQUENCE_LENGTH), np.int64),
        "position_ids": np.tile(np.arange(SEQUENCE_LENGTH), (BATCH_SIZE, 1)),
    }
    return [{"input_ids": rows, "labels": rows, **common_inputs} for rows in passages]


def compute_loss(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(
        logits[:, :-1].flatten(0, 1), torch.tensor(batch["labels"][:, 1:]).flatten()
    )


def train_in_pytorch(model: PreTrainedModel, batches: list[Batch]) -> list[float]:
    optimizer, losses = torch.optim.AdamW(model.parameters(), LEARNING_RATE), []
    for batch in batches:
        loss = compute_loss(model(torch.tensor(batch["input_ids"])).logits, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def evaluate_export(model: Path, batch: Batch) -> float:
    """Return the loss in stock ONNX Runtime. Unlike `Trainer`, it needs the empty KV cache as an input."""
    session = onnxruntime.InferenceSession(model)
    feed = {
        value.name: batch[value.name]
        if value.name in batch
        else np.zeros((BATCH_SIZE, value.shape[1], 0, value.shape[3]), "f")
        for value in session.get_inputs()
    }
    return compute_loss(torch.tensor(session.run(["logits"], feed)[0]), batch).item()


def train_on_meshes(model: Path, batches: list[Batch], work_directory: Path) -> dict[str, list[float]]:
    """Return each run's loss curve. The last batch is held out to evaluate the exported model."""
    *training_batches, test_batch = batches
    half, checkpoint, tuned = len(training_batches) // 2, work_directory / "checkpoint", work_directory / "tuned.onnx"
    dims = {"batch_size": BATCH_SIZE, "sequence_length": SEQUENCE_LENGTH, "past_sequence_length": 0}
    curves = {}
    for mesh in MESHES:
        print(f"Training on {mesh}", flush=True)
        ap.partition(model, mesh=mesh, train="causal-lm:logits", dims=dims).save(work_directory / mesh)
        with ap.Trainer(work_directory / mesh) as trainer:
            losses = [trainer.step(batch, LEARNING_RATE) for batch in training_batches[:half]]
            if mesh == "tp=2":
                trainer.save(checkpoint)
            losses += [trainer.step(batch, LEARNING_RATE) for batch in training_batches[half:]]
            trainer.export(tuned)
        curves[mesh] = [*losses, evaluate_export(tuned, test_batch)]

    print(f"Resuming on pp=2 from step {half} of tp=2", flush=True)
    with ap.Trainer(work_directory / "pp=2") as trainer:
        trainer.load(checkpoint)
        losses = [trainer.step(batch, LEARNING_RATE) for batch in training_batches[trainer.steps :]]
        trainer.export(tuned)
    return curves | {"resumed": [*curves["tp=2"][:half], *losses, evaluate_export(tuned, test_batch)]}


def compare_curves(curves: dict[str, list[float]], expected: list[float]) -> bool:
    """Print the curves side by side, and return True if all match `expected`."""
    print(f"\n{'step':>8}", *(f"{name:>9}" for name in ["PyTorch", *curves]))
    for step, losses in zip([*range(1, len(expected)), "exported"], zip(expected, *curves.values())):
        print(f"{step:>8}", *(f"{loss:9.5f}" for loss in losses))
    errors = [np.abs(np.subtract(curve, expected)).max() for curve in curves.values()]
    print(f"{'largest difference':<18}", *(f"{error:9.1e}" for error in errors))
    return all(error <= TOLERANCE for error in errors)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path, help="holds model.onnx and tokenizer.json")
    parser.add_argument("--original", default="distilbert/distilgpt2", help="the PyTorch model that was exported")
    arguments = parser.parse_args()

    text = "\n".join(page.read_text(encoding="utf-8") for page in sorted(DOCS.glob("*.md")))
    batches = sample_batches(
        AutoTokenizer.from_pretrained(arguments.export).encode(text, verbose=False), STEP_COUNT + 1
    )
    export = arguments.export / "model.onnx"
    with tempfile.TemporaryDirectory() as work_directory:
        curves = train_on_meshes(export, batches, Path(work_directory))
    print("Training in PyTorch", flush=True)
    original = AutoModelForCausalLM.from_pretrained(arguments.original).eval()  # the export has no dropout
    return 0 if compare_curves(curves, train_in_pytorch(original, batches)) else 1


if __name__ == "__main__":
    sys.exit(main())
