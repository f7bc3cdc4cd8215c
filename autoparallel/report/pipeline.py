"""The pipeline section of the summary. The dataclass fields are keys of `--json` and of the manifest."""

from collections.abc import Sequence
from dataclasses import dataclass

from autoparallel.plan import Plan
from autoparallel.plan.stages import Transfer
from autoparallel.report.phases import get_node_pass_count, get_step_timing
from autoparallel.report.text import format_bytes, format_seconds
from autoparallel.sharding.roles import get_pipeline_group


@dataclass(frozen=True)
class StageSummary:
    weight_bytes: int  # the maximum over its ranks
    seconds: float  # its busy time per step
    sends: list[str]  # the largest first
    sent_bytes: int  # per step, by the rank with the largest shards

    def __str__(self) -> str:
        text = f"{format_bytes(self.weight_bytes)} of weights, {format_seconds(self.seconds)}"
        more = f" and {len(self.sends) - 1} more" if len(self.sends) > 1 else ""
        return f"{text}, sends {format_bytes(self.sent_bytes)}: '{self.sends[0]}'{more}" if self.sends else text


@dataclass(frozen=True)
class PipelineSummary:
    objective: str
    stages: list[StageSummary]
    micro_batches: int  # at the planned sizes
    micro_batches_fixed: bool
    no_micro_batches: str | None  # the reason why a step of any size is not split

    def format_rows(self) -> dict[str, list[str]]:
        suffix = "" if self.micro_batches_fixed else "; a larger step has more"
        reason = self.no_micro_batches
        batches = f"none: {reason}" if reason else f"{self.micro_batches} at these sizes{suffix}"
        return {"Stages": [f"{index}: {stage}" for index, stage in enumerate(self.stages)], "Micro-batches": [batches]}


def summarize_pipeline(plan: Plan, rank_weight_bytes: Sequence[int]) -> PipelineSummary | None:
    if plan.stages is None:
        return None
    weight_bytes = list(map(int, plan.stages.weight_bytes))
    if plan.program.training_step:  # in a training step, `Stages.weight_bytes` includes the optimizer state
        weight_bytes = [rank_weight_bytes[rank] for rank in get_pipeline_group(plan.mesh, 0)]

    def count_bytes(transfer: Transfer) -> float:
        return transfer.bytes * get_node_pass_count(plan, plan.graph.produced[transfer.value].producer)

    stages = []
    transfers = sorted(plan.stages.transfers, key=count_bytes, reverse=True)
    for index, seconds in enumerate(get_step_timing(plan).stages):
        sends = [transfer for transfer in transfers if transfer.source == index]
        names = list(dict.fromkeys(send.value.name or "" for send in sends))
        sent_bytes = int(sum(count_bytes(send) * send.repeats for send in sends))
        stages.append(StageSummary(weight_bytes[index], seconds, names, sent_bytes))
    return PipelineSummary(
        objective=plan.request.objective,
        stages=stages,
        micro_batches=plan.prediction.micro_batches,
        micro_batches_fixed=plan.request.micro_batches is not None,
        no_micro_batches=plan.batching if isinstance(plan.batching, str) else None,
    )
