import json
import re

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import autoparallel as ap
from autoparallel.cli import command
from autoparallel.formats.manifest import Manifest
from autoparallel.verification.sample import generate_sample_inputs
from examples import transformer
from tests.support.programs import write_mlp


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    directory = tmp_path_factory.mktemp("decoder")
    onnx.save(transformer.build(cache=True, layers=1), directory / "model.onnx")
    ap.partition(directory / "model.onnx", mesh="tp=2").save(directory / "split")
    return directory


def invoke_bench(*arguments):
    return CliRunner().invoke(command, ["bench", "--seconds", "0", *map(str, arguments)])


def test_bench_measures_both_models_and_traces_every_rank(decoder, tmp_path):
    result = invoke_bench(decoder / "split", "--against", decoder / "model.onnx", "--trace", tmp_path / "trace.json")
    assert result.exit_code == 0, result.output
    for name in ("split", "unsplit"):
        assert re.search(rf"^{name} +[\d.]+ ms +[\d.]+ ms +[\d.]+ steps/s +-?\d+ MiB$", result.output, re.MULTILINE)
    percentages = re.findall(r"^[01] .* MiB +([\d.]+)% +([\d.]+)%$", result.output, re.MULTILINE)
    assert [0 < float(compute) + float(communication) <= 100 for compute, communication in percentages] == [True, True]

    assert "take turns.\n  AllReduce crosses the axis tp.\nRequests can be merged" in result.output

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["args"]["name"]: event["pid"] for event in events if event["ph"] == "M"}
    spans = {name: [e for e in events if e["ph"] == "X" and e["pid"] == pid] for name, pid in tracks.items()}
    for rank in ("rank 0", "rank 1"):
        assert {event["cat"] for event in spans[rank]} == {"compute", "communication"}
        assert any(event["name"].startswith("AllReduce") for event in spans[rank])
        for event in spans[rank]:
            assert any(0 <= event["ts"] - step["ts"] <= step["dur"] - event["dur"] for step in spans["caller"])


@pytest.mark.parametrize(("dims", "length"), [({}, 1), ({"sequence_length": 7}, 7)])
def test_generated_mask_covers_cache_and_new_tokens(decoder, dims, length):
    feeds = generate_sample_inputs(decoder / "split", Manifest.read(decoder / "split"), dims)
    assert (feeds["input_ids"].shape, feeds["attention_mask"].shape) == ((1, length), (1, 128 + length))
    assert feeds["attention_mask"].all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dim", "C=3"], "No input has a dynamic dim 'C'"),
        (["--against", "none.onnx"], "does not exist"),
        (["--trace", "nowhere/trace.json"], "does not exist"),
        (["--input", "in.npz", "--dim", "B=2"], "either --dim or --input"),
        (["--input", "in.npz"], "Did you mean 'ids'"),
    ],
)
def test_invalid_arguments_are_rejected(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    np.savez("in.npz", id=np.arange(2))
    result = invoke_bench(write_mlp(tmp_path / "mlp"), *arguments)
    assert (result.exit_code, message in result.output) == (2, True)
