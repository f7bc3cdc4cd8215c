"""Tests which models get an engine, and a failure of the engine during a stream, without worker processes."""

import json
import shutil
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
from starlette.testclient import TestClient

import autoparallel as ap
from autoparallel.errors import InputError, RankDiedError
from autoparallel.formats.manifest import Manifest
from autoparallel.generation import Completion
from autoparallel.generation.tokenizer import Tokenizer
from autoparallel.serving.app import Limits, build_application
from autoparallel.serving.openai import backends
from autoparallel.serving.openai.routes import build_routes
from tests.support.language_models import write_language_model
from tests.support.openai_server import read_error


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A decoder whose engine cannot start, because its config is invalid."""
    source, output_directory = write_language_model(tmp_path_factory.mktemp("source")), tmp_path_factory.mktemp("split")
    (source / "generation_config.json").write_text('{"eos_token_id": "end"}')
    ap.partition(source, "dp=1").save(output_directory)
    return output_directory


@pytest.fixture
def session(directory, monkeypatch):
    session = SimpleNamespace(manifest=Manifest.read(directory), executor=SimpleNamespace(restart_count=0))
    monkeypatch.setattr(backends, "Session", lambda _: nullcontext(session))
    return session


def test_decoder_without_engine_is_served_in_a_session(directory, session):
    with (
        pytest.warns(UserWarning, match="eos_token_id"),
        backends.open_backends({"m": directory}, {"max_length": None}) as opened,
    ):
        assert opened.sessions == {"m": session} and "eos_token_id" in opened.engine


def test_explicit_capacity_needs_an_engine(directory, session):
    with pytest.raises(InputError, match=r"--max-length.*eos_token_id"):
        backends.open_backends({"m": directory}, {"max_length": 64}).__enter__()


def test_missing_tokenizer_or_extra_is_the_reason(directory, session, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    for model_directory, reason in ((tmp_path, "no tokenizer.json"), (directory, "extra 'generate'")):
        with backends.open_backends({"m": model_directory}, {}) as opened:
            assert opened.sessions == {"m": session} and reason in opened.engine and reason in opened.embedder


def test_unreadable_tokenizer_starts_no_engine(directory, session, tmp_path, monkeypatch):
    shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    (tmp_path / "tokenizer.json").write_text("{")
    monkeypatch.setattr(backends, "Engine", lambda _: pytest.fail("The workers start twice."))
    with pytest.warns(UserWarning, match="Cannot read"), backends.open_backends({"m": tmp_path}, {}) as opened:
        assert opened.sessions == {"m": session}


def test_server_imports_without_other_extras():
    names = ["openai", "pydantic", "tokenizers", "jinja2", "llguidance", "torch"]
    code = f"import sys; sys.modules.update(dict.fromkeys({names})); import autoparallel.serving.server"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("token_count", [0, 2])
def test_engine_failure_reaches_a_streaming_client(directory, session, token_count):
    cancellations = []

    def submit(prompt, listener, **sampling):
        for _ in range(token_count):
            listener(Completion([1], "x", None, len(prompt), 0))
        listener(RankDiedError("Rank 0 has died."))
        return SimpleNamespace(cancel=lambda: cancellations.append(prompt))

    engine = SimpleNamespace(tokenizer=Tokenizer(directory), max_length=64, max_sequences=2, submit=submit)
    opened = backends.Backends({"m": session}, engine, "")
    with TestClient(build_application(opened.sessions, Limits(1000, 2), partial(build_routes, opened))) as client:
        response = client.post("/v1/completions", json={"model": "m", "prompt": [5], "stream": True, "n": 2})
    assert cancellations == [[5], [5]]
    if token_count:
        *chunks, last = (json.loads(event.removeprefix("data: ")) for event in response.text.strip().split("\n\n"))
        assert len(chunks) == token_count and last["error"]["message"] == "Rank 0 has died."
    else:
        assert read_error(response, 503).message == "Rank 0 has died."
