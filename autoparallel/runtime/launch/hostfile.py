"""Parses a host file in MPICH's or Open MPI's syntax, and converts it for the mpiexec of the mpich wheel."""

import re
from dataclasses import dataclass
from pathlib import Path

from autoparallel.errors import InputError
from autoparallel.runtime.launch.launchers import find_mpich_program

_HOST_PATTERN = re.compile(r"(?P<name>\w[\w.@-]*)(?::(?P<count>\S*))?")
_SLOT_OPTIONS = ("slots", "max_slots", "max-slots")  # Open MPI's, in order of precedence
_HYDRA_OPTIONS = ("user", "binding")  # passed to mpiexec unchanged
_OPTIONS = _SLOT_OPTIONS + _HYDRA_OPTIONS


@dataclass(frozen=True)
class HostFile:
    lines: tuple[str, ...]  # in the syntax of mpiexec.hydra

    @classmethod
    def read(cls, path: Path) -> HostFile:
        """Parse the UTF-8 file `path`. Raise InputError if it is unreadable, malformed or lists no host."""
        try:
            text = path.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise InputError(f"The host file {path} is not UTF-8 text: {error}.\nSave it as UTF-8.") from None
        except FileNotFoundError:
            raise InputError(f"The host file {path} does not exist.") from None
        except OSError as error:
            raise InputError(f"Cannot read the host file {path}: {error.strerror}.") from error
        lines = []
        for line_number, line in enumerate(text.splitlines(), 1):
            try:
                if entry := line.partition("#")[0].strip():
                    lines.append(_convert_entry(entry))
            except ValueError as error:
                raise InputError(
                    f"Line {line_number} of the host file {path}: {error}.\nWrite `host`, `host:2` or `host slots=2`."
                ) from None
        if not lines:
            raise InputError(f"The host file {path} lists no hosts.")
        return cls(tuple(lines))

    def build_command(self, rank_count: int, directory: Path) -> list[str]:
        """Write the host list into `directory`, and return the mpiexec command that starts `rank_count` ranks.

        Automatic cleanup is disabled: it kills all ranks when one dies, which would hide which rank died first.
        """
        path = directory / "hosts"
        path.write_text("".join(f"{line}\n" for line in self.lines), "utf-8")
        return [find_mpich_program("mpiexec.hydra"), "-disable-auto-cleanup", "-f", str(path), "-n", str(rank_count)]


def _convert_entry(entry: str) -> str:
    host_field, *option_fields = re.sub(r"\s*([:=])\s*", r"\1", entry).split()
    if not (host := _HOST_PATTERN.fullmatch(host_field)):
        raise ValueError(f"{host_field!r} is not a host name")
    options = {}
    for option in option_fields:
        key, _, value = option.partition("=")
        if key not in _OPTIONS or not value:
            raise ValueError(f"{option!r} is not one of {', '.join(f'{key}=...' for key in _OPTIONS)}")
        options[key] = value
    if host["count"] is not None and options.setdefault("slots", host["count"]) != host["count"]:
        raise ValueError(f"the rank count {host['count']} conflicts with slots={options['slots']}")
    slot_count = next((options[key] for key in _SLOT_OPTIONS if key in options), "1")
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", slot_count):
        raise ValueError(f"{slot_count!r} is not a positive rank count")
    hydra_options = (f"{key}={options[key]}" for key in _HYDRA_OPTIONS if key in options)
    return " ".join([f"{host['name']}:{slot_count}", *hydra_options])
