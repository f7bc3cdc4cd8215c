"""Builds an Optimum model around `Session`s, as Optimum's `from_pretrained` does around ONNX Runtime sessions."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import optimum.onnxruntime as optimum
from optimum.onnxruntime.modeling_seq2seq import ORTModelForConditionalGeneration, ORTModelForWhisper
from transformers import AutoConfig, GenerationConfig

from autoparallel.errors import InputError
from autoparallel.formats.manifest import Manifest
from autoparallel.formats.padding import align_tokens
from autoparallel.formats.states import PAST_PREFIX, PRESENT_PREFIX
from autoparallel.integrations.decoding import CachedDecoder
from autoparallel.integrations.generation import SPLIT_MODEL_CLASSES
from autoparallel.integrations.saving import disable_saving
from autoparallel.onnx_graph.trivial_session import get_trivial_session
from autoparallel.runtime import Session

_CPU = "CPUExecutionProvider"
_PADDING_POSITIONS = {"opt": -1, "biogpt": -1}  # by model type, as in transformers
type _Directories = Mapping[str, Path]  # model name -> output directory
type _Arguments = Mapping[str, Any]


class _OptimumSession:
    """Adapts a `Session` to Optimum. It reports the CPU provider, since the caller's tensors are on the host."""

    def __init__(self, session: Session) -> None:
        self.session, self._model_path = session, str(session.directory)
        self._sess = get_trivial_session()._sess  # Optimum creates an IOBinding from it, but never uses that

    def __getattr__(self, name: str) -> Any:
        return getattr(self.session, name)

    def get_providers(self) -> list[str]:
        return [_CPU]

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None) -> Any:
        """Run the session, converting left padding if the model's attention supports only right padding."""
        aligned = align_tokens(self.session.manifest, input_feed, ())
        names = output_names or [output.name for output in self.session.get_outputs()]
        return aligned.restore_outputs(names, self.session.run(names, aligned.feeds, run_options))


def load_model(
    directory: Path, directories: _Directories, model_class: Any, options: Mapping[str, Any], config: Any = None
) -> Any:
    """Return a `model_class` for the models in `directories`. `options` are the keyword arguments of `Session`."""
    try:
        config = config or AutoConfig.from_pretrained(directory, local_files_only=True, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"transformers cannot read the config in {directory}: {error}") from error
    model_class = model_class or _infer_model_class(config, directories)
    if not isinstance(model_class, type) or not issubclass(model_class, optimum.ORTModel):
        raise InputError(f"{model_class!r} is neither SentenceTransformer nor one of Optimum's ORTModel classes.")
    model_arguments = {"config": config, "use_io_binding": False, "model_save_dir": directory}
    if issubclass(model_class, ORTModelForConditionalGeneration):
        return _load_encoder_decoder(model_class, directory, directories, options, model_arguments)
    session = Session(_find_main_model(directories), **options)
    if not issubclass(model_class, optimum.ORTModelForCausalLM):
        return disable_saving(model_class(session=_OptimumSession(session), **model_arguments), directory)
    config.is_decoder, config.is_encoder_decoder = True, False
    model_arguments["generation_config"] = _load_generation_config(directory, config, has_cache := _has_cache(session))
    model = _get_split_class(model_class, has_cache)(session=_OptimumSession(session), **model_arguments)
    if has_cache:
        head_size = getattr(config, "head_dim", None) or getattr(model, "embed_size_per_head", None)
        model.split_decoder = CachedDecoder(session, None, head_size, _get_padding_position(model))
    return disable_saving(model, directory)


def _load_encoder_decoder(
    model_class: Any, directory: Path, directories: _Directories, options: _Arguments, model_arguments: _Arguments
) -> Any:
    """Load an encoder-decoder model, preferring the merged decoder if there is one."""
    config = model_arguments["config"]
    merged, with_past = _find_model(directories, "decoder.*merged"), _find_model(directories, "decoder.*with_past")
    encoder_directory = _find_model(directories, "encoder")
    decoder_directory = merged or _find_model(directories, "decoder(?!.*with_past)")
    if encoder_directory is None or decoder_directory is None:
        names = ", ".join(directories)
        raise InputError(f"{model_class.__name__} needs an encoder and a decoder, and {directory} has {names}.")
    encoder = Session(encoder_directory, **options)
    decoder = encoder.open(decoder_directory)
    cached_decoder = encoder.open(with_past) if with_past and not merged else decoder
    if model_class is optimum.ORTModelForSpeechSeq2Seq and config.model_type == "whisper":
        model_class = ORTModelForWhisper
    config.is_decoder, config.is_encoder_decoder, has_cache = False, True, _has_cache(cached_decoder)
    model = _get_split_class(model_class, has_cache)(
        encoder_session=_OptimumSession(encoder),
        decoder_session=_OptimumSession(cached_decoder),
        generation_config=_load_generation_config(directory, config, has_cache),
        **model_arguments,
    )
    if has_cache:
        prefill_decoder = None if cached_decoder is decoder else decoder
        model.decoder.split_decoder = CachedDecoder(cached_decoder, prefill_decoder, None, None)
    return disable_saving(model, directory)


def _get_split_class(model_class: Any, has_cache: bool) -> Any:
    if has_cache and model_class not in SPLIT_MODEL_CLASSES:
        supported = ", ".join(base.__name__ for base in SPLIT_MODEL_CLASSES)
        raise InputError(f"{model_class.__name__} cannot keep its cache on the ranks. These can: {supported}.")
    return SPLIT_MODEL_CLASSES[model_class] if has_cache else model_class


def _get_padding_position(model: Any) -> int | None:
    """Return the position of padding if the architecture derives its default `position_ids` from the mask."""
    return 1 if model.old_gpt_bigcode_modeling else _PADDING_POSITIONS.get(model.config.model_type)


def _has_cache(session: Session) -> bool:
    return any(spec.name.startswith(PAST_PREFIX) for spec in session.get_inputs())


def _find_model(directories: _Directories, pattern: str) -> Path | None:
    """Return the directory of the shortest name that matches `pattern`. A longer one is a variant, such as int8."""
    names = sorted((name for name in directories if re.search(pattern, name)), key=len)
    return directories[names[0]] if names else None


def _find_main_model(directories: _Directories) -> Path:
    if len(directories) == 1:
        return next(iter(directories.values()))
    if match := directories.get("model") or _find_model(directories, "decoder.*merged"):
        return match
    raise InputError(f"Cannot choose among the models {', '.join(directories)}.\nPartition only one, with --file.")


def _load_generation_config(directory: Path, config: Any, has_cache: bool) -> Any:
    config.use_cache = has_cache
    if (directory / "generation_config.json").is_file():
        generation = GenerationConfig.from_pretrained(directory)
    else:
        generation = GenerationConfig.from_model_config(config)
    generation.use_cache, generation.cache_implementation = has_cache, None
    for name, value in config._get_non_default_generation_parameters().items():
        setattr(generation, name, value)
        setattr(config, name, None)
    return generation


def _infer_model_class(config: Any, directories: _Directories) -> Any:
    """Choose Optimum's class from the models' inputs and outputs, or else from a name such as BertForMaskedLM."""
    if len(directories) > 1 and (encoder := _find_model(directories, "encoder")):
        inputs = {spec.name for spec in Manifest.read(encoder, require_files=False).inputs}
        by_input = {"input_features": optimum.ORTModelForSpeechSeq2Seq, "pixel_values": optimum.ORTModelForVision2Seq}
        return next((by_input[name] for name in by_input if name in inputs), optimum.ORTModelForSeq2SeqLM)
    outputs = {spec.name for spec in Manifest.read(_find_main_model(directories), require_files=False).outputs}
    if not outputs.isdisjoint(("last_hidden_state", "token_embeddings")):
        return optimum.ORTModelForFeatureExtraction
    if any(name.startswith(PRESENT_PREFIX) for name in outputs):
        return optimum.ORTModelForCausalLM
    for architecture in config.architectures or ():
        task = "CausalLM" if architecture.endswith("LMHeadModel") else architecture.rpartition("For")[2]
        if match := getattr(optimum, f"ORTModelFor{task}", None):
            return match
    raise InputError("config.json does not identify the model's task.\nPass an Optimum class as model_class.")
