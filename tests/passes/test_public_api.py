"""Checks that the shipped passes use only `autoparallel.__all__` and `autoparallel.pass_api`."""

import ast
import collections
import inspect
import math
import operator
import warnings
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

import autoparallel as ap
from autoparallel import pass_api
from autoparallel.rules import factors

PASS_FILES = sorted((Path(__file__).parents[2] / "passes").glob("*.py"))
LIBRARY_OBJECTS = [
    ir,
    ir.Model,
    ir.Graph,
    ir.Node,
    ir.Value,
    ir.Attr,
    ir.Shape,
    ir.Tensor,
    ir.DataType,
    ir.AttributeType,
]
LIBRARY_OBJECTS += [ir.node("Identity", []).attributes, np, np.ndarray, math, collections.Counter, list, set, str]
LIBRARY_OBJECTS += [ir.DataType.FLOAT, dict, operator, warnings]


def parse_nodes(path):
    return list(ast.walk(ast.parse(path.read_text())))


def get_member_names(owner):
    names = {*dir(owner), *getattr(owner, "__static_attributes__", ())}
    return names | set(inspect.get_annotations(owner)) if isinstance(owner, type) else names


def list_defined_names(class_node):
    """Return the fields, methods and instance attributes of a class in a pass."""
    names = [node.name for node in class_node.body if isinstance(node, ast.FunctionDef)]
    names += [node.target.id for node in class_node.body if isinstance(node, ast.AnnAssign)]
    attributes = [node for node in ast.walk(class_node) if isinstance(node, ast.Attribute)]
    return names + [node.attr for node in attributes if ast.unparse(node.value) == "self"]


@pytest.mark.parametrize("path", PASS_FILES, ids=lambda path: path.stem)
def test_pass_imports_only_public_names_and_copies_no_key(path):
    for node in parse_nodes(path):
        match node:
            case ast.Import(names=aliases):
                assert not any(alias.name.startswith("autoparallel.") for alias in aliases)
            case ast.ImportFrom(module=str(module), names=aliases) if module.startswith("autoparallel"):
                assert module == pass_api.__name__
                assert {alias.name for alias in aliases} <= set(pass_api.__all__)
            case ast.Constant(value=str(text)):
                assert not text.startswith("autoparallel.")
                assert text not in (pass_api.DOMAIN, pass_api.BARRIER)


def test_passes_access_only_public_members_of_public_types():
    public_objects = [getattr(module, name) for module in (ap, pass_api) for name in module.__all__]
    signature_members = [
        value for value in vars(factors).values() if getattr(value, "__module__", "") == factors.__name__
    ]
    types = [value for value in (*public_objects, *signature_members) if isinstance(value, type)]
    members = set().union(*map(get_member_names, (ap, *types, *LIBRARY_OBJECTS)))
    allowed = {name for name in members if not name.startswith("_")} | {"idx", "node"}  # of `Value.uses`
    classes = [node for path in PASS_FILES for node in parse_nodes(path) if isinstance(node, ast.ClassDef)]
    own_members = {name for node in classes for name in list_defined_names(node) if not name.startswith("_")}
    for path in PASS_FILES:
        nodes = parse_nodes(path)
        local_functions = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        accessed = {
            node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"
        }
        assert not accessed - allowed - own_members - local_functions, path.name
