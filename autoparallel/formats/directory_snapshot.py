"""Ensures that the files loaded from an output directory are the ones whose checksums were verified."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from autoparallel.errors import InputError
from autoparallel.formats.manifest import Manifest
from autoparallel.formats.model_metadata import SourceDescription


def compute_fingerprint(manifest: Manifest) -> str:
    """Return a hash that identifies an output. It covers all files, since `manifest` holds their checksums.

    The description is excluded: its migration depends on `plan.json`, which a remote host may lack.
    """
    return hashlib.sha256(replace(manifest, description=SourceDescription()).to_json().encode()).hexdigest()


@contextmanager
def guard_files(directory: Path, manifest: Manifest, rank: int | None = None) -> Iterator[None]:
    """Verify the checksums of all files, or those of `rank`, and on exit raise InputError if one has been modified.

    Loading takes no lock, so it needs no write permission and blocks no writer.
    """
    paths = [directory / name for name, file in manifest.files.items() if rank is None or rank in file.ranks]
    signatures = {path: _get_signature(path) for path in paths}

    def check_unmodified() -> None:
        if changed := [path for path, signature in signatures.items() if _get_signature(path) != signature]:
            raise InputError(f"{changed[0]} changed while it was being loaded.\nRetry after the write has ended.")

    try:
        manifest.check_contents(directory, rank)
        yield
    except Exception:
        check_unmodified()  # a concurrent modification is the more likely cause
        raise
    check_unmodified()


def _get_signature(path: Path) -> tuple[int, ...] | None:
    """Return the stat fields that reveal a modification. Writes and renames update the ctime, which cannot be reset."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
