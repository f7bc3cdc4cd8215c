"""Atomic replacement of one file, or of a set of files in a directory: one writer at a time, and crash-safe.

A listing, such as the manifest, names the other files. It is removed first and added last, so a directory that has
its listing is complete. A writer takes these steps in its scratch directory:

1. write the new files into `new`;
2. move the previous files to `old`;
3. rename `new` to `ready`;
4. move the files from `ready` to the target directory.

Recovery rolls back a write that stopped before step 3, and completes one that stopped after it.
"""

import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from autoparallel.errors import AutoParallelError, InputError

SCRATCH_NAME = ".autoparallel-writing"  # inside the target directory, so that a rename never crosses file systems
LOCK_NAME = ".autoparallel-lock"
_TEMPORARY_PREFIX = ".autoparallel-tmp-"
_LISTING_NAMES = ("manifest.json", "export.json", "split_models.json")


@contextmanager
def replace_files(directory: Path, list_previous_files: Callable[[Path], Sequence[str]]) -> Iterator[Path]:
    """Yield an empty staging directory, whose files replace the previous output in `directory` if the block succeeds.

    `list_previous_files` is called under the lock, and returns the names of the files to remove.
    """
    check_is_not_file(directory)
    scratch = directory / SCRATCH_NAME
    try:
        with lock_directory(directory):
            _recover_directory(directory)
            replaced = list_previous_files(directory)
            try:
                (scratch / "old").mkdir(parents=True)
                (scratch / "new").mkdir()
                yield scratch / "new"
                _swap_files(directory, replaced)
            finally:
                _recover_directory(directory)
    except OSError as error:
        raise AutoParallelError(f"cannot write the directory {directory}: {error.strerror or error}") from error


def read_listing(path: Path) -> bytes:
    """Return the content of the listing at `path`. During a write, wait for the writer or recover from its crash."""
    with suppress(FileNotFoundError):
        return path.read_bytes()
    directory = path.parent
    if not os.path.lexists(directory / SCRATCH_NAME):
        return path.read_bytes()  # a writer may just have finished
    with ExitStack() as stack:
        try:
            stack.enter_context(lock_directory(directory))
            _recover_directory(directory)
        except OSError as error:
            raise UnfinishedWriteError(
                f"A write of {directory} is unfinished, and cannot be recovered: {error.strerror or error}.\n"
                "Run the command once with write permission for it."
            ) from error
        return path.read_bytes()


class UnfinishedWriteError(InputError):
    """An interrupted write cannot be recovered until the user acts."""


def check_is_not_file(directory: Path) -> None:
    """Raise InputError if `directory` exists and is not a directory."""
    if os.path.lexists(directory) and not directory.is_dir():
        raise InputError(f"cannot write the directory {directory}: a file has that name")


@contextmanager
def create_temporary_directory(parent: Path) -> Iterator[Path]:
    """Yield a directory in `parent` for files that are then renamed, and remove those that killed writers left there.

    A writer locks its directory, so one that can be locked is stale.
    """
    for stale_directory in parent.glob(f"{_TEMPORARY_PREFIX}*"):
        if not stale_directory.is_symlink():
            with suppress(OSError), lock_directory(stale_directory, blocking=False):
                shutil.rmtree(stale_directory)
    parent.stat()  # a missing parent is an error, and `lock_directory` would create it
    directory = parent / f"{_TEMPORARY_PREFIX}{secrets.token_hex(8)}"
    with lock_directory(directory):
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def replace_file(path: Path, is_durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` if the block succeeds.

    Args:
        path: The file to create or replace. Its directory must exist.
        is_durable: Whether to flush the file to disk before the rename, so that it survives a power loss.
    """
    with create_temporary_directory(path.parent) as directory:
        temporary_path = directory / "file"
        yield temporary_path
        if is_durable:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)


@contextmanager
def lock_directory(directory: Path, lock_name: str = LOCK_NAME, blocking: bool = True) -> Iterator[None]:
    """Lock `directory`, creating it if needed. On exit, remove the file `lock_name` and a new directory that is empty.

    If `blocking` is False, raise TimeoutError when the lock is already held.
    """
    from filelock import FileLock  # slow to import, and a reader seldom needs it

    lock = FileLock(directory / lock_name, blocking=blocking, thread_local=False)
    with ExitStack() as cleanup:
        while not lock.is_locked:
            for missing in reversed([path for path in (directory, *directory.parents) if not path.exists()]):
                cleanup.callback(_remove_if_empty, missing)
                missing.mkdir(exist_ok=True)
            try:
                cleanup.enter_context(lock)
            except FileNotFoundError:
                if directory.exists():  # otherwise the previous lock holder created it, failed and removed it: retry
                    raise
        try:
            yield
        finally:
            # Unlink it before the release: filelock detects an unlinked file, so a waiter creates a new one.
            with suppress(OSError):
                (directory / lock_name).unlink()


def _swap_files(directory: Path, replaced: Sequence[str]) -> None:
    """Run steps 2 to 4. An interrupt can occur between any two lines, so the rollback inspects the disk."""
    old, new, ready = (directory / SCRATCH_NAME / name for name in ("old", "new", "ready"))
    written = _sort_listing_last(os.listdir(new))
    if conflicts := [name for name in written if name not in replaced and os.path.lexists(directory / name)]:
        raise InputError(
            f"{directory / conflicts[0]} already exists, and is not from an earlier output.\nChoose another directory."
        )
    try:
        _move_files(reversed(_sort_listing_last(replaced)), directory, old)
        new.rename(ready)
        _move_files(written, ready, directory)
    except BaseException:
        if ready.exists():
            _move_files([name for name in reversed(written) if not os.path.lexists(ready / name)], directory, ready)
            ready.rename(new)
        raise


def _recover_directory(directory: Path) -> None:
    """Restore the old files or complete the new ones, and remove the scratch directory. Safe to interrupt."""
    scratch = directory / SCRATCH_NAME
    old, ready = scratch / "old", scratch / "ready"
    for path in (scratch, old, ready):
        if path.is_symlink() or path.is_file():
            raise UnfinishedWriteError(f"{path} is a file or a symbolic link, not a directory.\nMove it elsewhere.")
    source = ready if ready.exists() else old
    if source.exists():
        _move_files(_sort_listing_last(os.listdir(source)), source, directory)
    for path in (old, scratch):  # `old` first: without `ready`, a later recovery would restore its files
        if path.exists():
            shutil.rmtree(path)


def _move_files(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        if os.path.lexists(target / name):
            raise UnfinishedWriteError(
                f"{target / name} already exists, so {source / name} from an unfinished write cannot be moved there.\n"
                "Move it elsewhere, and run the command again."
            )
        (source / name).rename(target / name)


def _sort_listing_last(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (name in _LISTING_NAMES, name))


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
