"""Reports the failure of a node that checks an assumption of the plan as an error in the inputs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from onnx import GraphProto

from autoparallel.formats.assumptions import build_assumption_error
from autoparallel.formats.metadata import ASSUMPTION
from autoparallel.onnx_graph.traversal import get_metadata, walk_nodes


def find_assumption_checks(graph: GraphProto) -> dict[str, str]:
    """Map the name of each check node in `graph` and its bodies to the text of its assumption."""
    return {node.name: text for node in walk_nodes(graph) if (text := get_metadata(node, ASSUMPTION))}


@contextmanager
def translate_check_failures(checks: Mapping[str, str]) -> Iterator[None]:
    """Raise AssumptionError if one of the nodes in `checks` fails. ONNX Runtime identifies it only by its name."""
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors have no common base
        for node_name, text in checks.items():
            if node_name in str(error):
                raise build_assumption_error(text) from error
        raise
