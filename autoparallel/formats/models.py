"""The file `split_models.json`, which lists the models and companion files of a partitioned model directory."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from autoparallel.errors import InputError
from autoparallel.formats.atomic_write import UnfinishedWriteError, read_listing
from autoparallel.formats.json_decoding import check_format_version, decode_json, report_corruption

FILE_NAME = "split_models.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class ListedModel:
    folder: str  # its output directory; "." if it is the only model
    source: str  # its ONNX file in the source directory


@dataclass(frozen=True)
class ModelListing:
    """The content of `split_models.json`. All paths are relative."""

    models: dict[str, ListedModel]  # by name
    companions: dict[str, int]  # the crc32 of each file that was copied, such as a config or a tokenizer
    format_version: int = FORMAT_VERSION

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"

    @classmethod
    def from_json(cls, text: bytes) -> ModelListing:
        with report_corruption():
            check_format_version(decode_json(text, dict[str, Any]), FORMAT_VERSION)
            listing = decode_json(text, cls)
            paths = [path for model in listing.models.values() for path in (model.folder, model.source)]
            for path in map(PurePosixPath, [*paths, *listing.companions]):
                if path.is_absolute() or ".." in path.parts:
                    raise ValueError(f"'{path}' is outside the directory")
            if not listing.models:
                raise ValueError("it lists no model")
        return listing

    @classmethod
    def read(cls, directory: str | os.PathLike[str]) -> ModelListing | None:
        """Return the listing in `directory`, or None if it has none."""
        path = Path(directory, FILE_NAME)
        try:
            return cls.from_json(read_listing(path))
        except FileNotFoundError, NotADirectoryError:
            return None
        except UnfinishedWriteError:
            raise
        except (InputError, OSError) as error:
            raise InputError(f"Cannot read {path}: {error}.\nPartition the model again.") from error


def find_model_directories(directory: str | os.PathLike[str]) -> dict[str, Path]:
    """Return each model's output directory, by name. Without a listing, `directory` is one model, named after it."""
    if listing := ModelListing.read(directory):
        return {name: Path(directory, model.folder) for name, model in listing.models.items()}
    return {Path(directory).resolve().name: Path(directory)}
