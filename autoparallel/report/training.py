"""The training section of the summary. The dataclass fields are keys of `--json` and of the manifest."""

from dataclasses import dataclass

MAX_LISTED_WEIGHTS = 2


@dataclass(frozen=True)
class WeightGroup:
    names: list[str]
    elements: int

    def __str__(self) -> str:
        named = ", ".join(map(repr, self.names[:MAX_LISTED_WEIGHTS]))
        more = f" and {len(self.names) - MAX_LISTED_WEIGHTS} more" if len(self.names) > MAX_LISTED_WEIGHTS else ""
        return f"{named}{more}, {self.elements:,} number{'s' * (self.elements != 1)}"


@dataclass(frozen=True)
class TrainingSummary:
    loss: str
    optimizer: str
    zero: int
    recomputes: bool
    micro_batches: int | None  # the maximum; None if the model's batch is static
    trained: WeightGroup
    frozen: dict[str, WeightGroup]  # by kind, or by the reason why they are not trained

    def format_rows(self) -> dict[str, list[str]]:
        savings = [f"ZeRO-{self.zero}"] * bool(self.zero) + ["recomputation"] * self.recomputes
        if self.micro_batches is None:
            batches = "one for each of the model's static batches"
        else:
            batches = "1" if self.micro_batches == 1 else f"up to {self.micro_batches}"
        return {
            "Training": [", ".join([self.loss, self.optimizer, *savings])],
            "Trained": [str(self.trained)],
            "Frozen": [f"{kind}: {group}" for kind, group in self.frozen.items()],
            "Micro-batches": [batches],
        }
