"""Parses the Markdown pages of the manual."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
# The changelog is left out, because it names what no longer exists.
PAGES = sorted({*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")} - {ROOT / "CHANGELOG.md"})
_FENCED_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.S | re.M)


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    line_offset: int  # the number of lines in the page before `text`


def read_blocks(page):
    text = page.read_text()
    return [
        Block(match[1], textwrap.dedent(match[2]), text.count("\n", 0, match.start(2)))
        for match in _FENCED_BLOCK.finditer(text)
    ]


def read_prose(page):
    return _FENCED_BLOCK.sub("", page.read_text())


def read_code_spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", read_prose(page))]


def find_commands(text):
    """Returns (launcher, arguments) for each line that runs `autoparallel`. `launcher` is the text before it."""
    lines = re.findall(r"^([^#\n]*? )?autoparallel +([a-z].*)", text.replace("\\\n", ""), re.M)
    return [(launcher.strip(), shlex.split(arguments, comments=True)) for launcher, arguments in lines]
