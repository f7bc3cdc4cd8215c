"""Detects that a weight file was overwritten in place, which would change the weights that a rank has mapped."""

import os
import weakref
from pathlib import Path

from autoparallel.formats.manifest import Manifest


class MappedWeights:
    """Watches open descriptors, so a file that is renamed, replaced or deleted does not count as modified."""

    def __init__(self, output_directory: Path, manifest: Manifest, rank: int) -> None:
        self._output_directory, self._manifest = output_directory, manifest
        names = [name for name, file in manifest.files.items() if rank in file.ranks and name.endswith(".data")]
        self._descriptors = {name: os.open(output_directory / name, os.O_RDONLY) for name in names}
        self._mtimes = {name: os.fstat(descriptor).st_mtime_ns for name, descriptor in self._descriptors.items()}
        for descriptor in self._descriptors.values():
            weakref.finalize(self, os.close, descriptor)

    def check_unchanged(self) -> None:
        """Raise InputError if a file was modified and no longer matches its checksum."""
        for name, descriptor in self._descriptors.items():
            if (mtime := os.fstat(descriptor).st_mtime_ns) != self._mtimes[name]:
                self._manifest.check_file(self._output_directory, name, "Open a new session.")
                self._mtimes[name] = mtime
