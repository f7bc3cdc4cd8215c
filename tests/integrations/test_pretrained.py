"""Small random models of real architectures, exported by Optimum. The reference is Optimum on the unsplit files."""

import shutil

import numpy as np
import onnxruntime
import pytest

import autoparallel as ap
from autoparallel.errors import InputError
from autoparallel.runtime.session.state import State
from tests.support.optimum_models import WORDS, export_with_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")
TEXTS = ["a b c d e", "x y"]
SEARCHES = [{"num_beams": 1}, {"num_beams": 3, "num_return_sequences": 2}]


@pytest.fixture(scope="module")
def transformers():
    """Imported lazily, since the import takes seconds in every process that collects the tests."""
    import transformers

    transformers.set_seed(0)
    return transformers


@pytest.fixture(scope="module")
def optimum():
    import optimum.onnxruntime

    return optimum.onnxruntime


def load_split(source, mesh, monkeypatch, model_class=None, **options):
    """Partition `source` and load the output. Assert that this process loads no model into ONNX Runtime."""
    ap.partition(source, mesh, **options).save(output_directory := source.with_name(f"split {mesh}"))
    loaded_models, original_init = [], onnxruntime.InferenceSession.__init__
    with monkeypatch.context() as patch:
        patch.setattr(
            onnxruntime.InferenceSession,
            "__init__",
            lambda s, m, *a: loaded_models.append(m) or original_init(s, m, *a),
        )
        model = ap.from_pretrained(output_directory, model_class)
    assert all(isinstance(loaded_model, bytes) and len(loaded_model) < 200 for loaded_model in loaded_models)
    return model


def assert_same_generation(split, unsplit, inputs, monkeypatch, searches=SEARCHES):
    for search in searches:
        options = {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False, **search}
        with monkeypatch.context() as patch:
            patch.setattr(State, "read", lambda *_: pytest.fail("the cache has left the ranks"))
            actual = split.generate(**inputs, **options).tolist()
        assert actual == unsplit.generate(**inputs, **options).tolist()
        assert len(set(actual[0][-6:])) > 1 or len({tuple(row) for row in actual}) > 1


def test_decoder_matches_optimum(transformers, optimum, tmp_path, monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(len(WORDS), num_hidden_layers=2, initializer_range=0.3, pad_token_id=0, **sizes)
    source = tmp_path / "llama"
    tokenizer = export_with_tokenizer(
        transformers, transformers.LlamaForCausalLM(config), "text-generation-with-past", source
    )
    split, unsplit = load_split(source, "2x2", monkeypatch), optimum.ORTModelForCausalLM.from_pretrained(source)
    assert isinstance(split, optimum.ORTModelForCausalLM)
    assert_same_generation(split, unsplit, tokenizer(TEXTS, padding=True, return_tensors="pt"), monkeypatch)

    repeating, greedy = tokenizer(["a b a b a b a"], return_tensors="pt"), {"max_new_tokens": 12, "do_sample": False}
    expected = unsplit.generate(**repeating, **greedy).tolist()
    assert split.generate(**repeating, **greedy, prompt_lookup_num_tokens=3).tolist() == expected
    assert split.generate(**repeating, **greedy, use_cache=False).tolist() == expected
    actual, reference = split(**repeating), unsplit(**repeating)
    np.testing.assert_allclose(actual.logits, reference.logits, atol=1e-4)
    np.testing.assert_allclose(actual.past_key_values[1][0], reference.past_key_values[1][0], atol=1e-4)

    pipelines = (transformers.pipeline("text-generation", model, tokenizer=tokenizer) for model in (split, unsplit))
    assert len({str(pipeline("a b", **greedy)) for pipeline in pipelines}) == 1
    split.session.close()


def test_encoder_decoder_matches_optimum_merged_or_not(transformers, optimum, tmp_path, monkeypatch):
    config = transformers.T5Config(
        len(WORDS), 32, 8, 64, 1, num_heads=4, decoder_start_token_id=0, initializer_factor=3
    )
    source, task = tmp_path / "t5", "text2text-generation"
    tokenizer = export_with_tokenizer(
        transformers, transformers.T5ForConditionalGeneration(config), f"{task}-with-past", source
    )
    unsplit, inputs = (
        optimum.ORTModelForSeq2SeqLM.from_pretrained(source),
        tokenizer(TEXTS, padding=True, return_tensors="pt"),
    )
    for mesh, files in (("2x2", ["encoder*", "*merged"]), ("2", ["*_model"])):
        split = load_split(source, mesh, monkeypatch, files=files)
        assert_same_generation(split, unsplit, inputs, monkeypatch)
        pipelines = (optimum.pipeline(task, model, tokenizer=tokenizer) for model in (split, unsplit))
        assert len({str(pipeline("a b", max_new_tokens=5)) for pipeline in pipelines}) == 1
        split.encoder.session.close()


def test_speech_model_matches_optimum(transformers, optimum, tmp_path, monkeypatch):
    layer_sizes = {
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
    }
    tokens = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "decoder_start_token_id": 2}
    config = transformers.WhisperConfig(
        len(WORDS), d_model=16, init_std=0.5, begin_suppress_tokens=None, **layer_sizes, **tokens
    )
    source = tmp_path / "whisper"
    export_with_tokenizer(
        transformers,
        transformers.WhisperForConditionalGeneration(config),
        "automatic-speech-recognition-with-past",
        source,
    )
    split = load_split(source, "2", monkeypatch, files=["encoder*", "*merged"])
    waves = list(np.random.default_rng(0).standard_normal((2, 16_000)))
    inputs = transformers.WhisperFeatureExtractor()(waves, sampling_rate=16_000, return_tensors="pt")
    unsplit = optimum.ORTModelForSpeechSeq2Seq.from_pretrained(source)
    assert_same_generation(
        split, unsplit, inputs, monkeypatch, [{"num_beams": n, "no_repeat_ngram_size": 1} for n in (1, 3)]
    )
    split.encoder.session.close()


def test_sentence_embeddings_match_the_unsplit_model(transformers, tmp_path, monkeypatch):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize

    bert, source = transformers.BertModel(transformers.BertConfig(len(WORDS), 32, 1, 2, 64)), tmp_path / "bert"
    export_with_tokenizer(transformers, bert, "feature-extraction", source)
    bert.save_pretrained(source)
    unsplit = SentenceTransformer(str(source), local_files_only=True)
    split = load_split(source, "dp=2", monkeypatch, SentenceTransformer)
    np.testing.assert_allclose(split.encode(TEXTS), unsplit.encode(TEXTS), atol=1e-5)
    split[0].model.session.close()

    unsplit.extend([Dense(32, 8), Normalize()])
    unsplit.save(str(source), create_model_card=False)
    split = load_split(source, "2", monkeypatch)
    np.testing.assert_allclose(split.encode(TEXTS), unsplit.encode(TEXTS), atol=1e-5)
    split[0].model.session.close()

    shutil.move(tmp_path / "split 2/config.json", tmp_path)
    with pytest.raises(InputError, match=r"no config\.json"):
        ap.from_pretrained(tmp_path / "split 2")
