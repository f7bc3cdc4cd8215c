"""A GPT-2 that PyTorch trains on two ranks of one thread, for training.py.

As a script it is one of the ranks. It prints its idle memory, and then for each line of input it takes a step and
prints the loss.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard, parallel
from transformers import GPT2LMHeadModel

RANKS = 2

type Step = Callable[[], float]


def compute_loss(model: nn.Module, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(ids, use_cache=False).logits.flatten(0, 1), labels.flatten())


def build_data_parallel_step(
    model: nn.Module, ids: torch.Tensor, labels: torch.Tensor, learning_rate: float, tuned: bool
) -> Step:
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=tuned)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=tuned or None)
    ids, labels = (rows.chunk(RANKS)[torch.distributed.get_rank()] for rows in (ids, labels))

    def step() -> float:
        loss = compute_loss(model, ids, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def build_tensor_parallel_step(
    model: GPT2LMHeadModel, ids: torch.Tensor, labels: torch.Tensor, learning_rate: float, tuned: bool
) -> Step:
    """Use Megatron's layout. The tied embedding and the logits are sharded by vocabulary; the loss gathers nothing."""
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (RANKS,))
    by_columns, by_rows = parallel.ColwiseParallel, parallel.RowwiseParallel
    plan = {
        "transformer.wte": by_rows(input_layouts=Replicate()),
        "transformer.h.*.attn.c_attn": by_columns(),
        "transformer.h.*.attn.c_proj": by_rows(),
        "transformer.h.*.mlp.c_fc": by_columns(),
        "transformer.h.*.mlp.c_proj": by_rows(),
        "lm_head": by_columns(output_layouts=Shard(-1), use_local_output=False),
    }
    for block in model.transformer.h:
        attention, mlp = block.attn, block.mlp
        # A rank's columns must be the queries, keys and values of its own heads.
        columns = torch.arange(3 * attention.split_size).view(3, RANKS, -1).transpose(0, 1).flatten()
        attention.split_size //= RANKS
        attention.c_attn, attention.c_proj = (
            convert_to_linear(attention.c_attn, columns),
            convert_to_linear(attention.c_proj),
        )
        mlp.c_fc, mlp.c_proj = convert_to_linear(mlp.c_fc), convert_to_linear(mlp.c_proj)
    parallel.parallelize_module(model, mesh, plan)
    model.lm_head.weight = model.transformer.wte.weight
    # The fused kernel cannot take sharded and replicated weights in one call.
    groups = [
        [weight for weight in model.parameters() if hasattr(weight, "placements") == is_sharded]
        for is_sharded in (True, False)
    ]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], learning_rate, fused=tuned or None)

    def step() -> float:
        with parallel.loss_parallel():
            loss = compute_loss(model, ids, labels)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def convert_to_linear(layer: nn.Module, columns: torch.Tensor | slice = slice(None)) -> nn.Linear:
    """DTensor shards a Linear, but not GPT-2's Conv1D, whose weight is transposed."""
    linear = nn.Linear(*layer.weight.shape, device="meta")
    linear.load_state_dict({"weight": layer.weight.T[columns].contiguous(), "bias": layer.bias[columns]}, assign=True)
    return linear


def main(repository: str, mesh: str, settings: str, work_directory: Path, rank: int) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    store = (work_directory / f"{mesh}-{settings}.store").as_uri()
    torch.distributed.init_process_group("gloo", store, world_size=RANKS, rank=rank)
    print(psutil.Process().memory_info().rss, flush=True)

    model = GPT2LMHeadModel.from_pretrained(repository).eval()  # without dropout, as the export
    for weight in model.parameters():
        weight.data = weight.data.clone()  # or the file would stay mapped, and count as the rank's memory
    batch = np.load(work_directory / "batch.npz")
    ids, labels = (torch.from_numpy(batch[name]) for name in ("input_ids", "labels"))
    prepare = {"dp=2": build_data_parallel_step, "tp=2": build_tensor_parallel_step}[mesh]
    step = prepare(model, ids, labels, float(batch["rate"]), tuned=settings == "tuned")
    for _ in sys.stdin:
        print(step(), flush=True)
    os._exit(0)  # a clean shutdown of Gloo is unnecessary here, and can abort


if __name__ == "__main__":
    main(*sys.argv[1:4], Path(sys.argv[4]), int(sys.argv[5]))
