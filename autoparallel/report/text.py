"""Formats sizes, times and tables for the terminal."""

from collections.abc import Iterable, Sequence

from autoparallel.errors import escape_control_characters


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def format_table(rows: Iterable[tuple[str, Sequence[str]]]) -> str:
    """Return (label, lines) `rows` as two aligned columns. A row without lines is omitted."""
    visible = [(label, lines) for label, lines in rows if lines]
    width = max(len(label) for label, _ in visible) + 2
    cells = ((label if index == 0 else "", line) for label, lines in visible for index, line in enumerate(lines))
    return escape_control_characters("\n".join(f"{label:{width}}{line}" for label, line in cells))
