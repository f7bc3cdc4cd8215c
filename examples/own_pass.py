"""A custom pass that merges two consecutive matrix products before the model is planned.

To make `--pass merge_products` find it, give your package this entry point:

    [project.entry-points."autoparallel.passes"]
    merge_products = "your_package.own_pass"
"""

import sys
import tempfile

import numpy as np
import onnx
import onnx_ir as ir

import autoparallel as ap


@ap.register_pass("merge_products")
class MergeProducts(ap.Pass):
    """Rewrites (x @ A) @ B to x @ (A @ B), where A and B are weights and x @ A has no other consumer."""

    works_on = "source"

    def run(self, program: ap.Program) -> bool:
        changed = False
        for block in program.blocks:
            for second in filter(is_product_with_weight, block):
                hidden = second.inputs[0]
                first = hidden.producer()
                if first is None or not is_product_with_weight(first) or len(hidden.uses()) > 1:
                    continue
                if hidden.is_graph_output() or not program.pinned.isdisjoint([hidden, *first.inputs, *second.inputs]):
                    continue
                merged = first.inputs[1].const_value.numpy() @ second.inputs[1].const_value.numpy()
                second.replace_input_with(0, first.inputs[0])
                second.replace_input_with(1, ir.val("merged", const_value=ir.tensor(merged)))
                first.graph.remove(first, safe=True)
                changed = True
        return changed


def is_product_with_weight(node: ir.Node) -> bool:
    weight = node.inputs[1].const_value if (node.domain, node.op_type) == ("", "MatMul") else None
    return weight is not None and len(weight.shape) == 2


def main() -> int:
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        main (float[B,16] x) => (float[B,16] y) { h = MatMul(x, up)  y = MatMul(h, down) }""")
    rng = np.random.default_rng(0)
    for name, shape in {"up": (16, 64), "down": (64, 16)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32), name))

    print(f"Without the pass:\n{ap.partition(model, mesh=2)[0]}\n")
    parts = ap.partition(model, mesh=2, passes=["merge_products"])
    print(f"With it:\n{parts[0]}\n")
    with tempfile.TemporaryDirectory() as output_directory:
        parts.save(output_directory)
        print(report := ap.verify(model, output_directory, threads=1))
    return 0 if report.ok else 1


if __name__ == "__main__":
    sys.exit(main())
