import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner

from autoparallel.cli.run import run
from autoparallel.errors import InputError
from autoparallel.formats.npz import read_npz, write_npz
from tests.support.programs import assert_same, make_numbers, parse_program, write_mlp, write_output_directory


def invoke_run(directory, input_file, output_file, *flags):
    arguments = [str(directory), "--input", str(input_file), "--output", str(output_file), *flags]
    return CliRunner().invoke(run, arguments, catch_exceptions=False)


def test_verbose_shows_the_log_of_each_worker(tmp_path):
    np.savez(tmp_path / "in.npz", ids=np.arange(2))
    paths = write_mlp(tmp_path / "mlp"), tmp_path / "in.npz", tmp_path / "out.npz"
    lines = invoke_run(*paths, "-v", "--executor", "segments").stderr.splitlines()
    assert len(lines) == 5 and lines[-1].startswith("Started 2 worker(s)")
    for rank in range(2):
        provider_line, load_line = (line for line in lines if line.startswith(f"Rank {rank} "))
        assert "CPUExecutionProvider" in provider_line and "with the segments executor" in load_line
    assert invoke_run(*paths).stderr == ""


def test_every_kind_of_value_and_message_goes_through_real_ranks(tmp_path):
    def build_main(rank, peer):
        text = f"""g (float[n,m] x, string[n] words, bfloat16[2] half, seq(float[k]) items)
            => (float[m] received, string[3] all, bfloat16[2] twice, seq(float[k]) items, float[3,c] swapped) {{
            flat = ReduceSum<keepdims=0>(x, zero)
            sent = @Send<group=[{rank},{peer}]>(flat)
            received = @Recv<group=[{peer},{rank}]>()
            all = @AllGather<group=[0,1], axis=0>(words, rows)
            twice = @AllReduce<group=[1,0], op="sum">(half)
            swapped = @AllToAll<group=[0,1], split_axis=1, concat_axis=0>(x, columns, rows)
        }}"""
        return parse_program(text, zero=np.array([0]), rows=np.array([2, 1]), columns=np.array([50000, 50000]))

    items = ("items", None, None, "")
    inputs = [("x", "float32", (3, "M"), "tp,_"), ("words", "string", (3,), "tp"), ("half", "bfloat16", (2,), "_")]
    outputs = [("received", "float32", ("M",), "_"), ("all", "string", (3,), "_"), ("twice", "bfloat16", (2,), "_")]
    outputs += [items, ("swapped", "float32", (3, "M"), "_,tp")]
    directory = write_output_directory(
        tmp_path / "a directory's; $name", [build_main(0, 1), build_main(1, 0)], [*inputs, items], outputs
    )
    x, words, half = make_numbers(3, 100000), np.array(["a", "", "größer"]), np.array([1.5, -2], ml_dtypes.bfloat16)
    write_npz(tmp_path / "in.npz", {"x": x, "words": words, "half": half, "items": [make_numbers(2), make_numbers(0)]})

    assert invoke_run(directory, tmp_path / "in.npz", tmp_path / "out").exit_code == 0
    expected = {"received": x[2], "all": words, "twice": (half + half).view("V2"), "swapped": x}
    assert_same(read_npz(tmp_path / "out", {"items": None}), expected | {"items": [make_numbers(2), make_numbers(0)]})


def test_bad_input_leaves_an_existing_output_unchanged(tmp_path):
    directory, input_file, output_file = write_mlp(tmp_path / "mlp"), tmp_path / "in.npz", tmp_path / "out.npz"
    output_file.write_text("earlier")
    np.savez(input_file, id=np.arange(2))
    with pytest.raises(InputError, match="Did you mean 'ids'"):
        invoke_run(directory, input_file, output_file)
    assert output_file.read_text() == "earlier"
    np.savez(input_file, ids=np.arange(2))
    with pytest.raises(InputError, match="does not exist"):
        invoke_run(directory, input_file, tmp_path / "nowhere" / "out.npz")


def test_any_name_is_written_so_that_numpy_reads_it(tmp_path):
    arrays = {name: make_numbers(2, seed=len(name)) for name in ("file", "allow_pickle", "/a/b:0", "x.npy", "ü")}
    write_npz(tmp_path / "out", arrays)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert_same(read_npz(tmp_path / "out"), arrays)
    with np.load(tmp_path / "out") as loaded:
        assert_same(dict(loaded), arrays)


@pytest.mark.parametrize("damage", ["missing", "truncated", "objects"])
def test_unreadable_npz_is_rejected(tmp_path, damage):
    path = tmp_path / "in.npz"
    if damage != "missing":
        np.savez(path, x=np.array([1], object if damage == "objects" else int))
    if damage == "truncated":
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match=r"Cannot read .*in\.npz"):
        read_npz(path)
