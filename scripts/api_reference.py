#!/usr/bin/env python3
"""Generates docs/api.md from the docstrings of the public API. The text above the marker is kept."""

import annotationlib
import inspect
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import autoparallel as ap
from autoparallel import errors
from autoparallel.runtime import State

PAGE = Path(__file__).resolve().parents[1] / "docs/api.md"
MARKER = "<!-- scripts/api_reference.py writes the rest of this page. -->\n"
SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n((?:    .*\n?)+)", re.M)


def list_public_objects() -> dict[str, Any]:
    """Return the exported functions and classes, the state that `Session.tie` returns, and the exceptions."""
    exceptions = {name: cls for name, cls in inspect.getmembers(errors, inspect.isclass) if issubclass(cls, Exception)}
    exported = {name: getattr(ap, name) for name in ap.__all__}
    objects = {name: value for name, value in exported.items() if callable(value) and name not in exceptions}
    return dict(sorted({**objects, "State": State}.items(), key=lambda item: item[0].lower())) | exceptions


def list_members(cls: type) -> dict[str, Any]:
    """Return the public methods and properties that `cls` defines or inherits from this package."""
    bases = [base for base in reversed(cls.__mro__) if base.__module__.startswith("autoparallel")]
    members = {name: getattr(cls, name) for base in bases for name in vars(base) if not name.startswith("_")}
    return {name: member for name, member in members.items() if inspect.isroutine(member) or is_property(member)}


def is_property(member: object) -> bool:
    return isinstance(member, property | cached_property)


def is_called_by_users(value: Any) -> bool:
    """Return False for a property, a class whose instances the package creates, and a method that always raises."""
    if inspect.isclass(value):
        return not (issubclass(value, (Exception, ap.Parts, ap.ProcessGroup, State)) or inspect.isabstract(value))
    if is_property(value):
        return False
    return annotationlib.get_annotations(value, format=annotationlib.Format.STRING).get("return") != "NoReturn"


def get_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    return [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]


class ElidedDefault:
    """Replaces a default whose repr is not an expression. That of a function has an address, which varies by run."""

    def __repr__(self) -> str:
        return "..."


def format_signature(function: Callable[..., Any]) -> str:
    parameters = [
        p.replace(default=ElidedDefault()) if p.default is not p.empty and "<" in repr(p.default) else p
        for p in get_parameters(function)
    ]
    return inspect.Signature(parameters).format(max_width=100)


def get_docstring(value: Any) -> str:
    """Return the docstring of `value`. For a class, append that of its own constructor."""
    constructor = vars(value).get("__init__") if inspect.isclass(value) else None
    return "\n\n".join(inspect.cleandoc(part.__doc__) for part in (value, constructor) if part and part.__doc__)


def format_section(match: re.Match[str]) -> str:
    """Convert one Google-style section to Markdown."""
    title, entries = match[1], [entry.strip() for entry in re.sub(r"\n {5,}", " ", match[2]).splitlines()]
    if title in ("Returns", "Yields"):
        return f"**{title}:** {' '.join(entries)}\n"
    bullets = (re.sub(r"^([*\w, ]+):", r"- `\1`:", entry) for entry in entries)
    return f"**{'Arguments' if title == 'Args' else title}:**\n\n" + "\n".join(bullets) + "\n"


def format_entry(heading: str, name: str, value: Any) -> Iterator[str]:
    yield f"{heading} {name}"
    if is_called_by_users(value):
        yield f"```text\n{name}{format_signature(value)}\n```"
    yield SECTION.sub(format_section, get_docstring(value)).strip()


def render_page() -> str:
    paragraphs = []
    for name, value in list_public_objects().items():
        paragraphs += format_entry("##", name, value)
        for member_name, member in list_members(value).items() if inspect.isclass(value) else ():
            if get_docstring(member):
                paragraphs += format_entry("###", f"{name}.{member_name}", member)
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "\n" + "\n\n".join(filter(None, paragraphs)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page())
