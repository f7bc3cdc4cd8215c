"""Loads a partitioned model directory as an Optimum or sentence-transformers model. Requires the extra `optimum`."""

from pathlib import Path
from typing import Any

from autoparallel.errors import InputError, build_missing_extra_error
from autoparallel.formats import FilePath
from autoparallel.formats.models import find_model_directories


def from_pretrained(folder: FilePath, model_class: type | None = None, **session_options: Any) -> Any:
    """Load a partitioned Optimum model directory as a model whose ONNX sessions run on the ranks.

    Args:
        folder: The output that `partition` wrote for a directory with a `config.json`.
        model_class: `SentenceTransformer`, or an Optimum class such as `ORTModelForCausalLM`. By default it is chosen
            from the directory's config and the models' inputs and outputs.
        **session_options: Keyword arguments for `Session`.

    Returns:
        An instance of `model_class` or of a subclass. It cannot be saved.

    Raises:
        InputError: If the extra `optimum` is not installed, `folder` has no `config.json`, or the models do not
            suit `model_class`.
    """
    path = Path(folder)
    model_directories = find_model_directories(path)
    if not (path / "config.json").is_file():
        raise InputError(f"{path} has no config.json.\nPartition Optimum's export directory, not a file in it.")
    if model_class is None:
        is_sentence_transformer = (path / "modules.json").is_file()
    else:
        is_sentence_transformer = model_class.__name__ == "SentenceTransformer"
    try:
        from autoparallel.integrations.models import load_model

        if is_sentence_transformer:
            from autoparallel.integrations.sentence_embeddings import load_sentence_transformer
    except ModuleNotFoundError as error:
        raise build_missing_extra_error("from_pretrained", "optimum", error) from error
    if is_sentence_transformer:
        return load_sentence_transformer(path, model_directories, session_options)
    return load_model(path, model_directories, model_class, session_options)
