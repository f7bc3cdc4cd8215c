"""Folds shape arithmetic into constants wherever its result is static."""

import numpy as np
import onnx_ir as ir

import autoparallel as ap


@ap.register_pass("fold_shapes")
class FoldShapes(ap.Pass):
    """Fold static shape arithmetic. Nodes that depend on dynamic dims remain, and a rank runs only those it needs."""

    works_on = "source"
    keeps_facts = True

    def run(self, program: ap.Program) -> bool:
        infos, changed, has_new_facts = program.facts.infos, False, False
        for block in program.blocks:
            for node in reversed(block.graph):
                value = node.outputs[0]
                dtype, shape, contents, *_ = infos.get(value, ap.TensorInfo())
                if dtype is None or contents is None or value.is_graph_output() or value in program.pinned:
                    continue
                if value.uses() and all(isinstance(element, int) for element in contents):
                    tensor = ir.Tensor(np.array(contents, dtype.numpy()).reshape(shape), dtype)  # type: ignore[arg-type]
                    constant = ir.val(value.name or "", const_value=tensor)
                    value.replace_all_uses_with(constant)
                    infos[constant] = ap.TensorInfo.from_tensor(tensor)
                    has_new_facts |= infos[constant] != infos[value]
                if not value.uses():
                    block.graph.remove(node, safe=True)
                    changed = True
        if has_new_facts:
            program.invalidate_facts()
        return changed
