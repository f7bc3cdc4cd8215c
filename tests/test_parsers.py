"""Fuzzes the project's parsers: any input must give a value or a clear error."""

import json
import random
import re

import onnx_ir as ir
import pytest

from autoparallel.cluster.units import SIZE
from autoparallel.errors import InputError
from autoparallel.formats.manifest import Manifest
from autoparallel.formats.tables import read_shardings
from autoparallel.ir import Op, TensorInfo, Unknown
from autoparallel.rules.notation import signature
from autoparallel.sharding import ProcessMesh, TensorDistAttr, parse_size
from tests.support.manifests import MANIFEST

ROUNDS = 3000
UNUSUAL_TOKENS = [
    *"012_?*+-/:,=()[]{}\"'\\.#xB \n\0\ud800é²٣\N{MULTIPLICATION SIGN}",
    *["", "-1", "00", "1.5", "1e999", "nan", "**", "//", "->", "True", "None", "div", "min"],
    *["9" * 30, "9" * 5000, "(" * 300],
]
MESH = ProcessMesh("dp=2,tp=2")
SHAPE = (parse_size("B"), 2304)


def fuzz_parser(parse, *samples, expected_errors=(InputError,)):
    """Call `parse` on random token-level mutations of `samples`, and return the accepted results."""
    rng, accepted = random.Random(0), []
    tokens = [re.findall(r"\w+|\W", sample) for sample in samples]
    for _ in range(ROUNDS):
        edited = list(rng.choice(tokens))
        for _ in range(rng.choice([1, 1, 2, 4])):
            index = rng.randrange(len(edited) + 1)
            edited[index : index + rng.randrange(2)] = [
                rng.choice(rng.choice([UNUSUAL_TOKENS, *tokens[:1], edited or [""]]))
            ]
        try:
            accepted.append(parse(text := "".join(edited)))
        except expected_errors as error:
            assert str(error).strip()
        except Exception as error:
            raise AssertionError(f"{text!r:.300} gives {error!r:.300}") from error
    assert ROUNDS / 100 < len(accepted) < ROUNDS
    return accepted


@pytest.mark.parametrize(
    "text", ["2X2", "2\N{MULTIPLICATION SIGN}2", "2 x 2", "2,2", "2*2", "DP=2, TP=2", " dp = 2,tp=2\n", "(2, 2)"]
)
def test_mesh_spellings_are_parsed(text):
    assert ProcessMesh(text) == MESH


@pytest.mark.parametrize("mesh", [{"x": 2.5}, {"x": "2"}, {3: 2}, {}, 2.5, None, "", "0", "2x", "dp=2,DP=2"])
def test_invalid_mesh_is_rejected(mesh):
    with pytest.raises(InputError, match="mesh"):
        ProcessMesh(mesh)


def test_fuzz_meshes():
    for mesh in fuzz_parser(ProcessMesh, "dp=2, tp=2", "2x2x2", "4"):
        assert ProcessMesh(str(mesh)) == mesh and 1 <= mesh.size <= 4096


def test_fuzz_layouts():
    def parse(text):
        return TensorDistAttr.parse(text, MESH, SHAPE)

    for attr in fuzz_parser(parse, "dp,3*12:tp*64", "_,dp+tp", "(B):dp,_ sum(tp)", "_,(div(4608, 2)):tp"):
        assert parse(str(attr)) == attr and attr.shape == SHAPE


def test_fuzz_size_expressions():
    for size in fuzz_parser(parse_size, "div(B + 1, 2)*min(S, 3) - max(-S, B*B)", "div(7, 2)", "2*B"):
        assert parse_size(str(size)) == size


def test_exponentially_large_size_expression_is_rejected():
    with pytest.raises(InputError, match="too large"):
        parse_size("*".join(f"(a{n} + b{n})" for n in range(60)))


def test_fuzz_byte_sizes():
    assert all(size > 0 for size in fuzz_parser(lambda text: SIZE.parse(text, "the limit"), "8 GiB", "1.5GB", "8g"))


def test_fuzz_rule_signatures():
    a, b, y = (TensorInfo(ir.DataType.FLOAT, shape) for shape in ((2, 4, 6), (6, 8), (2, 4, 8)))
    op = Op("MatMul", "", 21, (), (a, b), (y,))
    samples = "*b m k, *b k n -> *b m n", "_ m (k j), (k j) n -> _ m n", "*_, - -> b m n"
    fuzz_parser(
        lambda text: signature(op, text, sizes={"j": 2}, reduces="k"), *samples, expected_errors=(InputError, Unknown)
    )


def test_fuzz_manifests():
    for manifest in fuzz_parser(Manifest.from_json, json.dumps(json.loads(MANIFEST.to_json()), separators=(",", ":"))):
        assert Manifest.from_json(manifest.to_json()).inputs == manifest.inputs


def test_fuzz_every_manifest_entry():
    def iterate_entries(node):
        for key in range(len(node)) if isinstance(node, list) else list(node) if isinstance(node, dict) else ():
            yield node, key
            yield from iterate_entries(node[key])

    document, rejected_count = json.loads(MANIFEST.to_json()), 0
    for node, key in iterate_entries(document):
        original = node[key]
        for node[key] in (None, True, -1, 10**30, 0.5, "", "x", [], [[]], ["x"], {}, {"x": {}}):
            try:
                Manifest.from_json(json.dumps(document))
            except InputError:
                rejected_count += 1
        node[key] = original
    assert rejected_count > 500


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("s.json", '\ufeff{\r\n  "a.w": "_,tp",\r\n  "b": ["dp", "?"]\r\n}\r\n'),
        ("s.txt", '{"a.w": "_,tp", "b": "dp,?"}'),
        ("s.JSON", '{"a": {"w": "_,tp"}, "b": "dp,?"}'),
        ("s.toml", '\ufeff# layouts\r\na.w = "_,tp"\r\nb = "dp,?"'),
    ],
)
def test_shardings_file_variants_are_parsed(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_shardings(tmp_path / name) == {"a.w": "_,tp", "b": "dp,?"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("s.json", b'{"a.w": "_,tp", "a.w": "tp,_"}', r"'a\.w' has two"),
        ("s.toml", b'"a.w" = "_,tp"\na.w = "tp,_"', r"'a\.w' has two"),
        ("s.toml", b"\n", "is empty"),
        ("s.toml", 'w = "_,tp"'.encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_shardings_file_is_rejected(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_shardings(tmp_path / name)
