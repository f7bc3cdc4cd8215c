"""An export is written atomically, and replaces only a previous export."""

import json
import resource
import shutil

import onnx
import pytest

from autoparallel.errors import AutoParallelError, InputError
from autoparallel.exporting import export_ranks, export_stages
from tests.support.kills import make_rename_trigger, run_and_kill
from tests.support.pipelines import build_chain
from tests.support.plans import plan_model

for_each_export = pytest.mark.parametrize("export", [export_ranks, export_stages])


def read_tree(directory):
    return {str(path.relative_to(directory)): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture
def parts(tmp_path):
    plan_model(build_chain(2), "pp=2").save(tmp_path / "parts")
    return tmp_path / "parts"


def test_listing_maps_files_to_ranks(parts, tmp_path):
    export_ranks(parts, out := tmp_path / "out")
    files = json.loads((out / "export.json").read_text())["files"]
    assert files == {
        "libautoparallel_ops.so": [0, 1],
        "rank0.onnx": [0],
        "rank1.onnx": [1],
        "weights0.data": [0],
        "weights1.data": [1],
    }
    assert read_tree(out).keys() == {*files, "export.json"}
    weights = onnx.load(out / "rank1.onnx", load_external_data=False).graph.initializer
    assert [weight.external_data[0].value for weight in weights if weight.external_data] == ["weights1.data"] * 2


@for_each_export
def test_export_from_symlinks_gives_same_bytes(parts, tmp_path, export):
    export(parts, tmp_path / "first")
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(list(parts.iterdir())):
        path.symlink_to(path.rename(tmp_path / "blobs" / str(number)))
    export(parts, tmp_path / "second")
    shutil.rmtree(tmp_path / "blobs")
    assert read_tree(tmp_path / "first") == read_tree(tmp_path / "second")


@pytest.mark.parametrize(("previous_export", "export"), [(export_ranks, export_stages), (export_stages, export_ranks)])
def test_export_replaces_only_previous_export(parts, tmp_path, previous_export, export):
    previous_export(parts, out := tmp_path / "out")
    user_files = {"notes.txt": b"the user's own", "stage7.onnx": b"too", "manifest.json": b"{}"}
    for name, text in user_files.items():
        (out / name).write_bytes(text)
    export(parts, out)
    export(parts, tmp_path / "fresh")
    assert read_tree(out) == read_tree(tmp_path / "fresh") | user_files


@pytest.mark.parametrize("name", ["stage0.onnx", "weights1.data", "export.json"])
def test_user_file_is_never_replaced(parts, tmp_path, name):
    (out := tmp_path / "out").mkdir()
    (out / name).write_text('{"files": {}}')
    with pytest.raises(InputError, match=f"{name} already exists"):
        export_stages(parts, out)
    assert read_tree(out) == {name: b'{"files": {}}'}


def test_listing_cannot_remove_files_outside_directory(parts, tmp_path):
    export_stages(parts, out := tmp_path / "out")
    listing, before = json.loads((out / "export.json").read_text()), read_tree(tmp_path)
    listing["files"] |= {"../parts/plan.json": [], str(parts / "rank0.onnx"): []}
    (out / "export.json").write_text(json.dumps(listing))
    export_stages(parts, out)
    assert read_tree(tmp_path) == before


@for_each_export
@pytest.mark.parametrize(
    ("target", "message"),
    [("parts", "holds a partition"), ("other", "holds a partition"), ("parts/plan.json", "a file has that name")],
)
def test_no_partition_is_replaced(parts, tmp_path, export, target, message):
    shutil.copytree(parts, tmp_path / "other")
    before = read_tree(tmp_path)
    with pytest.raises(InputError, match=message):
        export(parts, tmp_path / target)
    assert read_tree(tmp_path) == before


@for_each_export
def test_damaged_output_is_rejected(parts, tmp_path, export):
    shutil.copy(parts / "weights0.data", parts / "weights1.data")
    with pytest.raises(InputError, match=r"weights1\.data is damaged"):
        export(parts, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("target", ["out", "new/deep"])
def test_failed_write_changes_nothing(parts, tmp_path, target):
    export_ranks(parts, tmp_path / "out")
    before, original_limit = read_tree(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, original_limit[1]))
    try:
        with pytest.raises(AutoParallelError, match=r"cannot write the directory .*File too large"):
            export_stages(parts, tmp_path / target)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limit)
    assert read_tree(tmp_path) == before


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("last_rename", ["out/rank0.onnx", "ready/stage1.onnx"])
def test_the_next_export_recovers_from_a_kill(parts, tmp_path, last_rename):
    export_ranks(parts, out := tmp_path / "out")
    before = read_tree(out)
    assert run_and_kill(lambda: export_stages(parts, out), make_rename_trigger(last_rename))
    export_ranks(parts, out)
    assert read_tree(out) == before


@for_each_export
def test_weights_changed_during_export_are_rejected(parts, tmp_path, export):
    def change_weights(step):
        if step == "Copying weights1.data":
            shutil.copy(parts / "weights0.data", parts / "weights1.data")

    with pytest.raises(InputError, match=r"weights1\.data changed"):
        export(parts, tmp_path / "out", progress=change_weights)
    assert not (tmp_path / "out").exists()
