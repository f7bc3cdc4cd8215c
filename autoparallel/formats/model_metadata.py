"""The manifest's record of the source model's metadata and declarations, which `Session` reports."""

from dataclasses import asdict, dataclass, field
from typing import Any

type DeclaredShape = tuple[int | str | None, ...]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class SourceDescription:
    metadata: ModelMetadata | None = None  # None if it was not recorded
    input_shapes: dict[str, DeclaredShape] = field(default_factory=dict)  # only for tensors that declare a shape
    output_shapes: dict[str, DeclaredShape] = field(default_factory=dict)
    initializer_names: tuple[str, ...] | None = None  # including those of subgraphs; None if unknown
    initializer_element_count: int | None = None  # the total over all initializers

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}
