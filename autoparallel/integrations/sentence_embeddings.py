"""A `SentenceTransformer` whose transformer runs on the ranks. Pooling and later modules run in the caller."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optimum.onnxruntime import ORTModelForFeatureExtraction
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.sentence_transformer.modules import Pooling

from autoparallel.integrations.models import load_model
from autoparallel.integrations.saving import disable_saving


class _SplitTransformer(Transformer):
    def _load_model(self, path: str, task: str, config: Any, *unused: Any, **model_kwargs: Any) -> Any:
        directories, options = model_kwargs["model_directories"], model_kwargs["session_options"]
        return load_model(Path(path), directories, ORTModelForFeatureExtraction, options, config)


class _SplitSentenceTransformer(SentenceTransformer):
    def _load_module_class_from_ref(self, *arguments: Any, **keywords: Any) -> Any:
        module_class = super()._load_module_class_from_ref(*arguments, **keywords)
        return _SplitTransformer if module_class is Transformer else module_class

    def _load_default_modules(self, path: str, *, model_kwargs: dict[str, Any], **unused: Any) -> Any:
        """Return the modules for a directory that has no `modules.json`."""
        transformer = _SplitTransformer(path, model_kwargs=model_kwargs, backend="onnx")
        is_causal = any(name.endswith("ForCausalLM") for name in transformer.config.architectures or ())
        return [transformer, Pooling(transformer.get_embedding_dimension(), "lasttoken" if is_causal else "mean")], {}


def load_sentence_transformer(directory: Path, directories: Mapping[str, Path], options: Mapping[str, Any]) -> Any:
    model_kwargs = {"model_directories": directories, "session_options": options}
    model = _SplitSentenceTransformer(
        str(directory), backend="onnx", device="cpu", local_files_only=True, model_kwargs=model_kwargs
    )
    return disable_saving(model, directory)
