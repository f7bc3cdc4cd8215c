"""A model at a limit works. One past it is rejected quickly, however large it would be after expansion."""

import re
import subprocess
import sys

import onnx
import pytest

import autoparallel as ap
from autoparallel.errors import InputError
from autoparallel.ir import limits
from tests.support.graphs import parse_test_model, partition_and_check

SCRIPT_WITH_RESOURCE_LIMITS = """
import resource, sys
from autoparallel.cli import command
import autoparallel.compiler, psutil
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
cases = zip(sys.argv[1::2], sys.argv[2::2])
print([command(["partition", path, "--mesh", mesh], standalone_mode=False) for path, mesh in cases])
"""


def make_nested_ifs(depth):
    text = "y0 = Relu(x)"
    for n in range(depth):
        other = f"else_branch = e () => (float[4] z{n}) {{ z{n} = Neg(x) }}"
        text = f"y{n + 1} = If(c) <then_branch = t () => (float[4] y{n}) {{ {text} }}, {other}>"
    return f"(float[4] x, bool c) => (float[4] y{depth}) {{ {text} }}"


def make_model_with_functions(bodies):
    """Return a model whose main graph calls the last of `bodies`. In each body, `F` calls the previous function."""
    header = '<ir_version: 10, opset_import: ["": 21, "own": 1]>'
    linked = (body.replace("F(", f"own.F{max(n - 1, 0)}(") for n, body in enumerate(bodies))
    function_header = '<domain: "own", opset_import: ["": 21, "own": 1]>'
    functions = (f"{function_header} F{n} (x, c) => (y) {{ {body} }}" for n, body in enumerate(linked))
    main = f"main (float[4] x, bool c) => (float[4] y) {{ y = own.F{len(bodies) - 1}(x, c) }}"
    return onnx.parser.parse_model("\n".join([header, main, *functions]))


CALL_TWICE = "h = F(x, c)  y = F(h, c)"
CALL_IN_BRANCH = "y = If(c) <then_branch = t () => (a) { a = F(x, c) }, else_branch = e () => (b) { b = Neg(x) }>"


def test_maximum_nesting_depth_works():
    parts = partition_and_check(make_nested_ifs(limits.MAX_NESTING), "x=x", feeds=[{"c": True}])
    assert len(parts.context.program.blocks) == 2 * limits.MAX_NESTING + 1


def test_node_limit_counts_expanded_functions(monkeypatch):
    model = make_model_with_functions(["y = Neg(x)", *[CALL_TWICE] * 4])
    monkeypatch.setattr(limits, "MAX_NODES", 16 + 31)
    assert len(ap.load(model).main_block) == 16
    monkeypatch.setattr(limits, "MAX_NODES", 16 + 30)
    with pytest.raises(InputError, match="more than 46 nodes once its functions are expanded"):
        ap.load(model)


@pytest.mark.skipif(sys.platform != "linux", reason="it caps the address space")
def test_oversized_models_are_rejected_in_little_memory_and_time(tmp_path):
    chain = " ".join(f"h{n + 1} = Neg(h{n})" for n in range(3000))
    cases = [
        (make_model_with_functions(["y = Neg(x)", *[CALL_TWICE] * 60]), "2", "more than 1,000,000 nodes"),
        (make_model_with_functions(["y = F(x, c)"]), "2", "'F0' calls itself"),
        (make_model_with_functions(["y = Neg(x)", *[CALL_IN_BRANCH] * 500]), "2", "nested more than 12 deep"),
        (parse_test_model(make_nested_ifs(limits.MAX_NESTING + 1)), "2", "nested more than 12 deep"),
        (f"main {make_nested_ifs(40)}", "2", "is not an ONNX model in onnxtxt format"),
        (f"main {make_nested_ifs(5000)}", "2", "is not an ONNX model in onnxtxt format"),
        (parse_test_model(make_nested_ifs(1)), "100000x100000", "more than 4096 ranks"),
        (parse_test_model(f"(float[4] h0) => (float[4] h3000) {{ {chain} }}"), "4096", "more than 10,000,000 nodes"),
    ]
    arguments = []
    for index, (model, mesh, _) in enumerate(cases):
        path = tmp_path / f"{index}.{'onnxtxt' if isinstance(model, str) else 'onnx'}"
        path.write_text(model) if isinstance(model, str) else onnx.save(model, path)
        arguments += path, mesh
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT_WITH_RESOURCE_LIMITS, *arguments], capture_output=True, text=True, cwd=tmp_path
    )
    assert result.stdout.strip() == str([2] * len(cases)), result.stderr
    for (*_, message), error in zip(cases, re.split(r"^Error: ", result.stderr, flags=re.MULTILINE)[1:], strict=True):
        assert message in error
