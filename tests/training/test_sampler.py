import numpy as np
import pytest

from autoparallel.training.run_state import RunSettings
from autoparallel.training.sampler import Sampler


def take_batches(sampler, position, count):
    rows = []
    for _ in range(count):
        batch, position = sampler.take_rows(position)
        assert len(batch) == sampler.batch_size
        rows += batch.tolist()
    return rows, position


@pytest.mark.parametrize("batch_size", [1, 3, 5, 10])
def test_each_epoch_is_another_permutation_for_any_batch_size(batch_size):
    sampler = Sampler(10, batch_size, seed=7)
    rows, position = take_batches(sampler, sampler.find_position(0), 30 // batch_size)
    epochs = np.reshape(rows, (3, 10))
    assert (np.sort(epochs) == np.arange(10)).all()
    assert len(np.unique(epochs, axis=0)) == 3
    assert rows == take_batches(Sampler(10, 2, seed=7), sampler.find_position(0), 15)[0]
    assert rows != take_batches(Sampler(10, 2, seed=8), sampler.find_position(0), 15)[0]
    assert position == sampler.find_position(30 // batch_size)


def test_another_seed_takes_effect_with_the_next_epoch():
    sampler = Sampler(10, 4, seed=7)
    first, position = take_batches(sampler, sampler.find_position(0), 1)
    rest, _ = take_batches(Sampler(10, 8, seed=None), position, 2)
    assert sorted(first + rest[:6]) == rest[6:] == list(range(10))


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
@pytest.mark.parametrize("warmup_steps", [0, 3, 12])
def test_schedule_matches_transformers(schedule, warmup_steps):
    torch, optimization = pytest.importorskip("torch"), pytest.importorskip("transformers.optimization")
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5)
    name = "constant_with_warmup" if schedule == "constant" else schedule
    scheduler = optimization.get_scheduler(name, optimizer, warmup_steps, 10)
    settings = RunSettings(10, 0.5, warmup_steps, schedule, None, False, 0)
    for step_index in range(10):
        assert settings.compute_learning_rate(step_index) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
