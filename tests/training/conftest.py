import pytest

from tests.support.training import create_language_model_task


@pytest.fixture(scope="package")
def task():
    return create_language_model_task()


@pytest.fixture(scope="package")
def step_directory(task, tmp_path_factory):
    """The output directory of the task's step for one rank, with SGD and momentum."""
    path = tmp_path_factory.mktemp("one")
    task.partition(momentum=0.9).save(path)
    return path
