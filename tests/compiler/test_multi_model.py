import json

import onnx
import pytest
from click.testing import CliRunner

import autoparallel as ap
from autoparallel.cli import command
from autoparallel.compiler.parts import predict_combined_peak
from autoparallel.errors import AutoParallelError, InputError
from autoparallel.formats.manifest import Manifest
from tests.support.graphs import assert_same, make_random_feeds, parse_test_model, run_reference_model
from tests.support.launching import get_descendants

MLP = """(float[B,{0},512] a, float[512,{1}] w1, float[{1},512] w2) => (float[B,{0},512] o) {{
    h = MatMul(a, w1)  o = MatMul(h, w2) }}"""
MODELS = {"encoder": parse_test_model(MLP.format("E", 512)), "decoder": parse_test_model(MLP.format("D", 1024))}


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source/onnx").mkdir(parents=True)
    (tmp_path / "source/1_Pooling").mkdir()
    for name, model in (*MODELS.items(), ("encoder_fp16", MODELS["encoder"])):
        onnx.save(model, tmp_path / f"source/onnx/{name}.onnx")
    for name in ("config.json", "spiece.model", "1_Pooling/config.json", "model.safetensors"):
        (tmp_path / "source" / name).write_text("{}")
    return tmp_path / "source"


def run_command(*arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


def list_entries(directory):
    return {path.name for path in directory.iterdir()}


def test_all_models_are_split_and_run_on_one_set_of_ranks(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run_command("partition", source, "--mesh", "2", "--dim", "E=7", "--dim", "B=2")
    assert "Wrote 4 rank programs to source.2" in result.output and "encoder_fp16.onnx" in result.output
    out = tmp_path / "source.2"
    assert list_entries(out) == {"encoder", "decoder", "config.json", "spiece.model", "1_Pooling", "split_models.json"}
    with ap.Session(out / "encoder") as encoder:
        ranks, decoder = get_descendants(), encoder.open(out / "decoder")
        assert get_descendants() == ranks
        for _ in range(2):
            for session, model in zip((encoder, decoder), MODELS.values()):
                feeds = make_random_feeds(model, B=2, E=3, D=4)
                assert_same(session.run(None, feeds), [run_reference_model(model, feeds)["o"]])
            encoder.executor._supervisor.connections.kill()  # both are loaded again
    assert run_command("verify", source, out).output.count("OK") == 2
    with pytest.raises(InputError, match=r"several models. Give one of them:\n.*decoder\n.*encoder"):
        ap.Session(out)


def test_memory_limit_applies_to_all_models_together(source):
    options = {"devices": 2, "objective": "throughput", "dims": {"D": 1, "E": 1}}
    min_peak = predict_combined_peak(ap.partition(source, "2", dims=options["dims"]).models.values())
    parts = ap.partition(source, memory_limit=int(1.02 * min_peak), **options)
    assert predict_combined_peak(parts.models.values()) <= 1.02 * min_peak
    assert len({model_parts.summary.mesh for model_parts in parts.models.values()}) == 1
    assert all(
        model_parts.summary.peak_bytes < 0.9 * min_peak for model_parts in parts.models.values()
    )  # each would fit alone
    with pytest.raises(AutoParallelError, match=r"does not fit(.|\n)*--file"):
        ap.partition(source, "2", memory_limit=int(0.9 * min_peak), dims=options["dims"])


def test_single_model_is_written_next_to_its_config(source, tmp_path):
    ap.partition(source, "2", files=["*fp16.onnx"]).save(tmp_path / "out")
    assert {"manifest.json", "rank1.onnx", "config.json"} <= list_entries(tmp_path / "out")


def test_save_replaces_only_previous_output(source, tmp_path):
    out, parts = tmp_path / "out", ap.partition(source, "2")
    parts.save(out)
    (out / "config.json").write_text('{"changed": true}')
    (out / "encoder/notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"notes\.txt already exists"):
        parts.save(out)
    (out / "encoder/notes.txt").rename(out / "notes.txt")
    parts.save(out)
    assert json.loads((out / "config.json").read_text()) == {"changed": True}
    ap.partition(MODELS["encoder"], "1").save(out)
    assert {name for name in list_entries(out) if not name.startswith(("rank", "weights"))} == {
        "config.json",
        "notes.txt",
        "manifest.json",
        "plan.json",
    }


@pytest.mark.parametrize(
    ("edited_name", "change"),
    [
        ("config.json", "config"),
        ("generation_config.json", "config"),
        ("1_Pooling/config.json", "graph"),
        ("generation_config.json", "inner width"),
        ("config.json", "single file"),
        ("1_Pooling/config.json", "single file"),
    ],
)
def test_edited_config_is_not_applied_to_another_model(source, tmp_path, edited_name, change):
    output_directory = tmp_path / "out"
    other_model = parse_test_model(MLP.format("E", 64) if change == "inner width" else MLP.format("F", 512))
    parts = ap.partition(source, "1", files=["encoder"])
    parts.save(output_directory)
    (output_directory / edited_name).write_text('{"edited": true}')
    parts.save(output_directory)
    if change == "config":
        (source / "config.json").write_text('{"eos_token_id": 2}')
    else:
        onnx.save(other_model, source / "onnx/encoder.onnx")
    other = ap.partition(other_model, "1") if change == "single file" else ap.partition(source, "1", files=["encoder"])
    manifest = (output_directory / "manifest.json").read_bytes()
    with pytest.raises(InputError, match=f"{edited_name} was edited or added for the earlier model"):
        other.save(output_directory)
    assert (output_directory / edited_name).read_text() == '{"edited": true}'
    assert (output_directory / "manifest.json").read_bytes() == manifest
    (output_directory / edited_name).rename(tmp_path / "backup.json")
    other.save(output_directory)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--file", "vision"], "no model in"), (["--dim", "Z=1"], "no dynamic dim 'Z'"), (["--shard", "z=_"], "'z'")],
)
def test_name_absent_from_all_models_is_rejected(source, arguments, message):
    result = run_command("partition", source, "--mesh", "2", "--plan-only", *arguments)
    assert result.exit_code == 2 and message in result.output


def test_listing_cannot_name_files_outside_directory(source, tmp_path):
    ap.partition(source, "1").save(out := tmp_path / "out")
    listing = out / "split_models.json"
    listing.write_text(listing.read_text().replace('"spiece.model"', '"../source/spiece.model"'))
    with pytest.raises(InputError, match="outside the directory"):
        ap.partition(source, "1").save(out)


def test_model_limit_excludes_resident_bytes_of_other_models(source, tmp_path):
    limit = 2**25
    ap.partition(source, "2", memory_limit=limit).save(tmp_path / "out")
    encoder, decoder = (Manifest.read(tmp_path / "out" / name).memory.stages[0] for name in MODELS)
    assert encoder.limit_bytes + decoder.resident_bytes == pytest.approx(limit)
    assert decoder.limit_bytes + encoder.resident_bytes == pytest.approx(limit)
