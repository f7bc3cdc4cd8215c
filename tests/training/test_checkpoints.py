import json

import numpy as np
import pytest

from autoparallel.errors import InputError
from autoparallel.training import remote_weights
from tests.support.kills import make_rename_trigger, run_and_kill
from tests.support.training import (
    ADAMW_LEARNING_RATES,
    LEARNING_RATES,
    assert_same_result,
    create_mlp_task,
    export_model,
    run_steps,
    start_thread_trainer,
    train_in_pytorch,
)


def save_after_first_step(task, step_directory, checkpoint):
    with start_thread_trainer(step_directory) as trainer:
        trainer.step(task.batches[0], LEARNING_RATES[0])
        trainer.save(checkpoint)
    return checkpoint / "checkpoint.npz"


def drop_first_step(result):
    return result._replace(losses=result.losses[1:], norms=result.norms[1:])


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("tp=2", {"shardings": {"wu*": "_,tp", "wd*": "tp,_"}, "plan": "propagate"}),
        ("pp=2", {"cuts": ["x1"]}),
    ],
)
def test_training_resumes_on_another_mesh(tmp_path, monkeypatch, mesh, options):
    monkeypatch.setattr(remote_weights, "CHUNK_SIZE", 100)
    task = create_mlp_task()
    task.partition("dp=3", optimizer="adamw", zero=3).save(tmp_path / "first")
    task.partition(mesh, optimizer="adamw", **options).save(tmp_path / "second")
    with start_thread_trainer(tmp_path / "first") as trainer:
        trainer.step(task.batches[0], ADAMW_LEARNING_RATES[0])
        trainer.save(tmp_path / "saved")
    with start_thread_trainer(tmp_path / "second") as trainer:
        trainer.step(task.batches[1], 1)  # which the checkpoint undoes
        trainer.load(tmp_path / "saved")
        actual = run_steps(trainer, task.batches[1:], ADAMW_LEARNING_RATES[1:])
        assert trainer.steps == 3
    assert_same_result(actual, drop_first_step(train_in_pytorch(task, ADAMW_LEARNING_RATES, "adamw")))


def test_sliced_weight_is_stored_as_one_tensor(task, step_directory, tmp_path):
    save_after_first_step(task, step_directory, tmp_path / "saved")
    task.partition(momentum=0.9, no_passes="split_projections").save(tmp_path / "unsliced")
    with start_thread_trainer(tmp_path / "unsliced") as trainer:
        trainer.load(tmp_path / "saved")
        actual = run_steps(trainer, task.batches[1:], LEARNING_RATES[1:])
    assert_same_result(actual, drop_first_step(train_in_pytorch(task, momentum=0.9)))


@pytest.mark.parametrize(
    ("other", "options", "error"),
    [
        (create_mlp_task(1, wb0=np.ones(64)), {}, "belongs to a different model"),
        (create_mlp_task(1), {"optimizer": "adamw"}, r"different optimizer: sgd with moments \[\]"),
        (create_mlp_task(1), {"freeze": "wb0"}, "has different trained weights or adapters, such as 'wb0'"),
    ],
)
def test_incompatible_checkpoint_is_neither_loaded_nor_replaced(tmp_path, other, options, error):
    task = create_mlp_task(1)
    task.partition().save(tmp_path / "own")
    file = save_after_first_step(task, tmp_path / "own", tmp_path)
    before = file.read_bytes()
    other.partition(**options).save(tmp_path / "other")
    with start_thread_trainer(tmp_path / "other") as trainer:
        for method in (trainer.load, trainer.save):
            with pytest.raises(InputError, match=error):
                method(tmp_path)
    assert file.read_bytes() == before


def test_checkpoint_with_different_lora_alpha_is_rejected(tmp_path):
    task = create_mlp_task(1)
    for alpha in (2, 4):
        task.partition(lora=2, lora_alpha=alpha).save(tmp_path / str(alpha))
    save_after_first_step(task, tmp_path / "2", tmp_path)
    with pytest.raises(InputError, match=r"--lora-alpha / rank\) \[1.0\], expected \[2.0\]"):
        start_thread_trainer(tmp_path / "4", checkpoint=tmp_path)


def test_corrupt_checkpoint_is_rejected_and_changes_nothing(task, step_directory, tmp_path):
    file = save_after_first_step(task, step_directory, tmp_path)
    content, arrays = file.read_bytes(), dict(np.load(file))
    last, header = list(arrays)[-1], json.loads(str(arrays["header"]))
    offset = content.rindex(arrays[last].tobytes()) + 5
    corruptions = [
        lambda: file.write_bytes(content[: len(content) // 2]),
        lambda: file.write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]),
        lambda: file.write_bytes(b""),
        lambda: np.savez(file, **{name: array for name, array in arrays.items() if name != last}),
        lambda: np.savez(file, **arrays | {last: arrays[last][1:]}),
        lambda: np.savez(file, **arrays | {last: arrays[last].astype(str)}),
        lambda: np.savez(file, **arrays | {"header": json.dumps(header | {"steps": -1})}),
        lambda: np.savez(file, **arrays | {"header": json.dumps({"format_version": 3})}),
        file.unlink,
    ]
    with start_thread_trainer(step_directory) as trainer:
        for corrupt in corruptions:
            corrupt()
            with pytest.raises(InputError, match="Cannot read the checkpoint"):
                trainer.load(tmp_path)
        assert_same_result(run_steps(trainer, task.batches), train_in_pytorch(task, momentum=0.9))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_killed_writer_keeps_previous_checkpoint_and_next_writer_cleans_up(task, step_directory, tmp_path):
    file = save_after_first_step(task, step_directory, tmp_path)
    before = file.read_bytes()

    def save_initial_state():
        with start_thread_trainer(step_directory) as trainer:
            trainer.save(tmp_path)

    assert run_and_kill(save_initial_state, make_rename_trigger("/file"))
    assert file.read_bytes() == before
    save_initial_state()
    assert list(tmp_path.iterdir()) == [file]
    with start_thread_trainer(step_directory) as trainer:
        initial_model = export_model(trainer)
        trainer.load(tmp_path)
        assert (trainer.steps, export_model(trainer)) == (0, initial_model)
