"""Writers of one directory are serialized, and a writer that is killed at any step loses no data."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import filelock
import pytest

from autoparallel.errors import InputError
from autoparallel.formats.atomic_write import SCRATCH_NAME, read_listing, replace_files
from tests.support.kills import make_rename_trigger, make_step_trigger, run_and_kill

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

OLD = {"manifest.json": "both only-old", "both": "old", "only-old": "old"}
NEW = {"manifest.json": "both only-new", "both": "new", "only-new": "new"}
USER_FILES = {"notes": "the user's own"}


def list_previous_files(directory):
    listing = directory / "manifest.json"
    return [listing.name, *listing.read_text().split()] if listing.exists() else []


def create_files(directory, files):
    directory.mkdir(exist_ok=True)
    for name, text in files.items():
        (directory / name).write_text(text)


def write_output(directory, files):
    with replace_files(directory, list_previous_files) as new:
        create_files(new, files)


def read_files(directory, pattern="*"):
    return {path.name: path.is_file() and path.read_text() for path in directory.glob(pattern)}


def read_visible_files(directory):
    return read_files(directory, "[!.]*")


def iterate_killed_copies(original, operation):
    """Yield one copy of `original` for each step of `operation`, on which it was killed before that step."""
    for step_index in count():
        directory = shutil.copytree(original, original.with_name(f"{original.name}-{step_index}"))
        if not run_and_kill(lambda: operation(directory), make_step_trigger(step_index)):  # noqa: B023
            return
        yield directory


def read_manifest(directory):
    read_listing(directory / "manifest.json")


def test_reader_finds_a_complete_output_after_a_kill_at_any_step(tmp_path):
    create_files(tmp_path / "out", OLD | USER_FILES)
    outcomes = []
    for directory in iterate_killed_copies(tmp_path / "out", lambda directory: write_output(directory, NEW)):
        read_manifest(directory)
        outcomes.append([OLD | USER_FILES, NEW | USER_FILES].index(read_visible_files(directory)))
    assert outcomes == sorted(outcomes) and min(outcomes.count(0), outcomes.count(1)) > 5


@pytest.mark.parametrize("initial_files", [{}, OLD])
def test_writer_leaves_only_its_output_after_a_kill_at_any_step(tmp_path, initial_files):
    create_files(tmp_path / "out", initial_files | USER_FILES)
    third = {"manifest.json": "third", "third": ""}
    for directory in iterate_killed_copies(tmp_path / "out", lambda directory: write_output(directory, NEW)):
        write_output(directory, third)
        assert read_files(directory) == third | USER_FILES


@pytest.mark.parametrize(("last_rename", "expected"), [("/new", OLD), ("ready/only-new", NEW)])
def test_recovery_survives_a_kill_at_any_step(tmp_path, last_rename, expected):
    create_files(original := tmp_path / "out", OLD)
    assert run_and_kill(lambda: write_output(original, NEW), make_rename_trigger(last_rename))
    for directory in iterate_killed_copies(original, read_manifest):
        with pytest.raises(KeyboardInterrupt), replace_files(directory, list_previous_files):
            raise KeyboardInterrupt
        assert read_files(directory) == expected


@pytest.mark.parametrize(("last_rename", "expected"), [("/new", OLD), ("ready/both", NEW)])
def test_recovery_keeps_a_file_created_after_the_kill(tmp_path, last_rename, expected):
    create_files(tmp_path, OLD)
    assert run_and_kill(lambda: write_output(tmp_path, NEW), make_rename_trigger(last_rename))
    create_files(tmp_path, {"both": "the user's own"})
    with pytest.raises(InputError, match="both already exists"):
        read_manifest(tmp_path)
    (tmp_path / "both").rename(tmp_path / "notes")
    read_manifest(tmp_path)
    assert read_files(tmp_path) == expected | USER_FILES


@pytest.mark.parametrize("link", [SCRATCH_NAME, f"{SCRATCH_NAME}/old", f"{SCRATCH_NAME}/ready"])
def test_recovery_does_not_follow_symlinks(tmp_path, link):
    create_files(tmp_path / "elsewhere", USER_FILES)
    (tmp_path / "out" / link).parent.mkdir(parents=True)
    (tmp_path / "out" / link).symlink_to(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="is a file or a symbolic link"):
        read_manifest(tmp_path / "out")
    assert read_files(tmp_path / "elsewhere") == USER_FILES


def test_file_as_target_directory_raises_input_error(tmp_path):
    create_files(tmp_path, USER_FILES)
    with pytest.raises(InputError, match="a file has that name"):
        write_output(tmp_path / "notes", NEW)


@pytest.fixture
def lock_contended(monkeypatch):
    """An event that is set when an attempt to acquire a lock fails."""
    event, acquire = threading.Event(), filelock.FileLock._acquire

    def acquire_and_report(lock):
        acquire(lock)
        if not lock.is_locked:
            event.set()

    monkeypatch.setattr(filelock.FileLock, "_acquire", acquire_and_report)
    return event


def test_second_writer_waits_and_replaces_the_first_output(tmp_path, lock_contended):
    with ThreadPoolExecutor() as pool, replace_files(tmp_path, list_previous_files) as new:
        second = pool.submit(write_output, tmp_path, NEW)
        assert lock_contended.wait(60)
        create_files(new, OLD)
    second.result()
    assert read_files(tmp_path) == NEW


def test_waiting_writer_succeeds_if_the_directory_creator_fails(tmp_path, lock_contended):
    directory = tmp_path / "new" / "deep"
    with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt), replace_files(directory, list_previous_files):
        second = pool.submit(write_output, directory, NEW)
        assert lock_contended.wait(60)
        raise KeyboardInterrupt
    second.result()
    assert read_files(directory) == NEW


def test_reader_waits_only_while_the_listing_is_missing(tmp_path, lock_contended):
    with ThreadPoolExecutor() as pool, replace_files(tmp_path, list_previous_files) as new:
        reader = pool.submit(read_listing, tmp_path / "manifest.json")
        assert lock_contended.wait(60)
        create_files(new, OLD)
    with replace_files(tmp_path, list_previous_files):
        assert read_listing(tmp_path / "manifest.json") == reader.result() == OLD["manifest.json"].encode()
