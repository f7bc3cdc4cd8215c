"""Checks that the links, paths, flags and names on every page exist."""

import builtins
import inspect
import re
from functools import cache

import onnx
import pytest

import autoparallel as ap
from autoparallel.cli import command
from tests.docs.pages import PAGES, ROOT, find_commands, read_blocks, read_code_spans, read_prose

SOURCE_DIRECTORIES = ("autoparallel", "passes", "examples", "scripts")
EXTERNAL_NAMES = {
    *("MemcpyFromHost", "MemcpyToHost", "add_initializer", "use_tf32"),  # ONNX Runtime
    *("attention_bias", "router_weights"),  # its operators
    *("--mpi", "--shm-size", "UCX_NET_DEVICES"),  # Slurm, Docker and UCX
    *("V1", "V2", "model_fp16", "save_pretrained"),  # NumPy and Optimum
    "autoparallel_requests_total",  # prometheus_client adds the suffix
    "requires_grad",  # PyTorch
}
"""Flags and identifiers of other software, which the manual mentions and the source does not."""

pytestmark = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@cache
def list_source_files():
    paths = (path for directory in (*SOURCE_DIRECTORIES, "tests") for path in (ROOT / directory).rglob("*"))
    return [path.relative_to(ROOT) for path in paths if path.is_file() and path.suffix in ("", ".py", ".c", ".h")]


@cache
def collect_identifiers(*directories):
    """All identifiers and flags in the source files under `directories`."""
    paths = (path for path in list_source_files() if path.parts[0] in directories)
    text = "\n".join(f"{path}\n{(ROOT / path).read_text(errors='replace')}" for path in paths)
    return {*re.findall(r"\w+", text), *re.findall(r"--[\w-]+", text), *dir(builtins), *EXTERNAL_NAMES}


def get_flags(subcommand):
    return {"--help", *(flag for option in subcommand.params for flag in option.opts + option.secondary_opts)}


def check_paths(page):
    for path in re.findall(r"\b(?:scripts|examples|tests)/[\w/]+(?:\.\w+)?", page.read_text()):
        yield path, (ROOT / path).exists()
    for span in read_code_spans(page):
        if match := re.match(r"[\w/]+\.(?:py|c)\b", span):
            yield span, any(path.match(match[0]) for path in list_source_files())


def check_flags(page):
    """A flag must belong to the subcommand that precedes it, or else to any subcommand or script."""
    all_flags = set().union(*map(get_flags, command.commands.values()))
    for span in read_code_spans(page):
        name = span.removeprefix("autoparallel ").split()[0]
        if span.startswith("autoparallel "):
            yield span, name in command.commands or name.startswith("-")
        if name in command.commands:
            flags = get_flags(command.commands[name])
        else:
            flags = all_flags | collect_identifiers("scripts", "examples", *get_extra_directories(page))
        for flag in re.findall(r"(?<![\w-])--[a-z][\w-]*", span):
            yield flag, flag in flags


def get_extra_directories(page):
    return ("tests",) if page.stem in ("CONTRIBUTING", "architecture") else ()


def check_public_api(page):
    """`ap.name` must be public, and `Class.member` a member of that public class."""
    for name in re.findall(r"\bap\.(\w+)", page.read_text()):
        yield f"ap.{name}", name in ap.__all__
    for span in read_code_spans(page):
        for class_name, member in re.findall(r"\b([A-Z]\w+)\.(\w+)", span):
            if class_name in ap.__all__:
                public_class = getattr(ap, class_name)
                is_field = re.search(rf"(self\.|^    ){member}\b", inspect.getsource(public_class), re.M)
                yield f"{class_name}.{member}", hasattr(public_class, member) or bool(is_field)


def check_identifiers(page):
    """The leading name of a span must occur in the source, if it is snake_case, capitalized, called or a keyword."""
    identifiers = collect_identifiers(*SOURCE_DIRECTORIES, *get_extra_directories(page))
    python_code = "".join(block.text for block in read_blocks(page) if block.language == "python")
    identifiers = identifiers | set(re.findall(r'@ap\.register_\w+\("(\w+)', python_code))
    for span in read_code_spans(page):
        if match := re.match(r"@?([A-Za-z][\w.]*)(\(|=(?!\d+,)|$)", span):
            for name in match[1].split("."):
                if match[2] or re.search(r"[A-Z_]", name):
                    yield name, name in identifiers or onnx.defs.has(name)


def test_names_exist(page):
    checks = (check_paths, check_flags, check_public_api, check_identifiers)
    results = [result for check in checks for result in check(page)]
    missing_names = sorted({name for name, exists in results if not exists})
    assert not missing_names, f"{missing_names} do not exist; list names of other software in EXTERNAL_NAMES"
    has_code = any(block.language == "python" or find_commands(block.text) for block in read_blocks(page))
    assert results or has_code, "the page has no command, Python block, path, flag or name that a test checks"


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in list_anchors(target), f"{name}#{anchor}"
