"""Adds gradient accumulation: forward and backward run once per micro-batch, and the rest of the step runs once."""

import json

import onnx_ir as ir

import autoparallel as ap
from autoparallel.pass_api import ACCUMULATORS_KEY

from .editing import create_value_like, replace_uses
from .steps import find_micro_batch_terms, get_training_step


@ap.register_pass("accumulate_gradients")
class AccumulateGradients(ap.Pass):
    """Give the loss and each gradient an input for the running sum, and an output with this micro-batch added.

    Each Add directly follows the producer of its term, so the term is freed at once. The sum is reduced across ranks
    only after the last micro-batch.
    """

    def run(self, parts: ap.Parts) -> bool:
        step = get_training_step(parts.context.program)
        if not parts.has_micro_batches:
            return False
        for program in parts:
            graph = program.main.graph
            sums = dict(_insert_accumulator(term, graph) for term in find_micro_batch_terms(graph, step))
            program.main.metadata_props[ACCUMULATORS_KEY] = json.dumps(sums)
        return True


def _insert_accumulator(term: ir.Value, graph: ir.Graph) -> tuple[str | None, str | None]:
    """Add `term` to a new graph input, and return the names of that input and of the new output."""
    previous_sum, total, producer = create_value_like(term, "/so_far"), create_value_like(term, "/sum"), term.producer()
    assert producer is not None
    addition = ir.node("Add", [previous_sum, term], outputs=[total])
    graph.insert_after(producer, addition)
    replace_uses([term], [total], excluded_node=addition)
    graph.inputs.append(previous_sum)
    graph.outputs.append(total)
    return previous_sum.name, total.name
