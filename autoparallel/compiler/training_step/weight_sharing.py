"""Restores the model's parameter sharing: ties the copies that an exporter made, and separates what it merged."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from itertools import combinations

import numpy as np
import onnx
import onnx_ir as ir

from autoparallel.autodiff.registry import ARITHMETIC
from autoparallel.compiler.training_step.provenance import Provenance
from autoparallel.compiler.training_step.statistics import is_running_statistic
from autoparallel.compiler.training_step.weight_uses import (
    Use,
    count_non_unit_dims,
    find_only_use,
    find_source,
    find_uses,
    get_fill_value,
    get_fixed_role,
    get_other_operand,
    get_tensor,
    has_data,
    is_additive_mask,
    is_binary,
    is_lookup,
    is_normalization,
    is_product,
    resolve_use,
)
from autoparallel.errors import InputError
from autoparallel.formats.training import SeparatedWeight, TiedWeight
from autoparallel.ir import Program
from autoparallel.ir.block import describe_node
from autoparallel.onnx_graph.traversal import get_model_graphs
from autoparallel.rules.traits import Primitive, get_traits

_CORNER_SIZE = 4  # of the block whose elements index the candidates for a tie


class ParameterSharing:
    """Edits `program` and `weights` so that each parameter is one initializer, and records the edits for the export.

    `weights` are the float initializers of the main graph, by name. `source` is the model that will be exported.
    """

    def __init__(
        self, program: Program, weights: dict[str, ir.Value], source: onnx.ModelProto, provenance: Provenance
    ) -> None:
        self.tied: list[TiedWeight] = []
        self.separated: list[SeparatedWeight] = []
        self.ambiguous: dict[str, str] = {}
        """For each weight that may be one parameter or several, the reason."""
        self.origins = dict(provenance.origins)
        """As in `Provenance`, with the new initializers."""
        self._program, self._weights, self._provenance = program, weights, provenance
        stored_nodes = (node for graph in get_model_graphs(source) for node in graph.node)
        self._stored_outputs = {name for node in stored_nodes for name in node.output}
        self._stored_origins = {origin for name in weights for origin in provenance.origins.get(name, ())}
        self._name_counts = Counter(value.name for value in program.values())
        self._scopes = {block.graph: {outer.graph for outer in block.scope_chain} for block in program.blocks}
        self._products = {node for node in program.facts.ops if is_product(program, node)}
        self._inserted: set[ir.Node] = set()

    def restore(self, shared: Collection[str], untied: Collection[str]) -> None:
        """Tie and separate the weights. Each in `shared` is one parameter, and each in `untied` is one per use."""
        self._tie_copies([weight for name, weight in self._weights.items() if name not in untied])
        for name, weight in list(self._weights.items()):
            if name not in shared:
                self._separate_identities(weight, is_forced=name in untied)
        for name, weight in list(self._weights.items()):
            if name in untied:
                self._separate_all_uses(weight)
            elif name not in shared and len(weight.uses()) > 1 and self.origins.get(name) is not None:
                self._separate_by_metadata(weight)
            elif name not in shared:
                self._separate_by_structure(weight)

    def separate_statistics(self) -> None:
        """Give each batch normalization layer its own running statistics. A layer is identified by its scale."""
        for weight in list(self._weights.values()):
            self._separate_identities(weight, only_statistics=True)
        for weight in list(self._weights.values()):
            groups: dict[Hashable, list[Use]] = {None: []}
            for use in weight.uses():
                layers = frozenset(_get_statistic_key(*final) for final in resolve_use(*use))
                groups.setdefault(layers if layers and None not in layers else None, []).append(use)
            self._separate_groups(weight, list(filter(None, groups.values())))

    def get_stored_name(self, name: str) -> str:
        """Return the name of the source's tensor that holds the initial value of the weight `name`."""
        source = next((edit.source for edit in self.separated if edit.name == name), None)
        return name if source is None else self.get_stored_name(source)

    # Copies of one parameter

    def _tie_copies(self, weights: Iterable[ir.Value]) -> None:
        candidates = defaultdict(list)
        for weight in filter(self._may_be_tied, weights):
            array = get_tensor(weight).numpy()
            corner = array[(slice(_CORNER_SIZE),) * array.ndim].astype(np.float32)
            with np.errstate(over="ignore"):
                key = tuple(sorted(array.shape)), np.sort(corner, None).astype(np.float16).tobytes()
            candidates[key].append(weight)
        for group in (group for group in candidates.values() if len(group) > 1):
            group.sort(key=lambda weight: (-get_tensor(weight).dtype.bitwidth, not self._is_table(weight)))
            while group:
                members = [group.pop(0)]
                for member in members:
                    members += [other for other in group if self._are_same_parameter(member, other)]
                    group[:] = [other for other in group if other not in members]
                for copy in members[1:]:
                    self._tie(copy, members[0])

    def _may_be_tied(self, weight: ir.Value) -> bool:
        name, provenance = weight.name or "", self._provenance
        if not has_data(weight) or not weight.uses() or weight.is_graph_output():
            return False
        if (origins := self.origins.get(name)) is not None:
            return any(provenance.is_parameter[origin] for origin in origins)
        if provenance.is_pytorch and name in provenance.constant_nodes:
            return False
        return get_fill_value(weight) is None and not is_binary(weight) and not is_additive_mask(weight)

    def _are_same_parameter(self, first: ir.Value, second: ir.Value) -> bool:
        """Return True for two copies of a parameter. Equality does not suffice: layers often start as clones."""
        origins = [self.origins.get(weight.name or "") for weight in (first, second)]
        if all(origins):
            return origins[0] == origins[1] and _find_transposition(first, second) is not None
        uses = find_uses(first), find_uses(second)
        if self._is_shared_layer(*uses) or not self._can_run_together(*uses):
            return _find_transposition(first, second) is not None
        return _are_equal(first, second, is_transposed=True) and not _are_equal(first, second)

    def _tie(self, copy: ir.Value, original: ir.Value) -> None:
        name, dtype, graph = copy.name or "", get_tensor(copy).dtype, self._program.model.graph
        is_transposed = bool(_find_transposition(original, copy))
        nodes = [
            ir.node("Transpose", [original], {"perm": [1, 0]}) if is_transposed else ir.node("Identity", [original])
        ]
        if dtype != get_tensor(original).dtype:
            nodes[0].outputs[0].name = self._create_name(f"{name}/tied")
            nodes.append(ir.node("Cast", nodes[0].outputs, {"to": int(dtype)}))
        del graph.initializers[name], self._weights[name]
        nodes[-1].outputs[0].name = name
        copy.replace_all_uses_with(nodes[-1].outputs[0])
        graph.insert_before(graph[0], nodes)
        self._inserted.update(nodes)
        self.tied.append(TiedWeight(name, original.name or "", is_transposed))

    # Equal parameters in one initializer

    def _separate_identities(self, weight: ir.Value, is_forced: bool = False, only_statistics: bool = False) -> None:
        """Undo TorchScript's deduplication, which replaces equal parameters by an Identity of the first."""
        copies = defaultdict(list)  # the branches of an If may each have one of the same name
        for node in weight.consumers():
            is_copy = get_traits(node).primitive is Primitive.COPY and node not in self._inserted
            if is_copy and not node.outputs[0].is_graph_output() and node.outputs[0].name in self._stored_outputs:
                copies[node.outputs[0].name or ""].append(node)
        for name, nodes in copies.items():
            uses = [use for node in nodes for use in find_uses(node.outputs[0])]
            others = [use for direct in weight.uses() if direct.node not in nodes for use in resolve_use(*direct)]
            if only_statistics:
                is_separate = bool(others) and all(is_running_statistic(*use) for use in uses)
            else:
                run_together = self._can_run_together(uses, others)
                is_separate = run_together and (is_forced or self._is_clone(weight, uses, others))
            if not is_separate:
                continue
            if self._name_counts[name] != len(nodes):
                copy = self._redirect_uses(weight, [(node, 0) for node in nodes], name)
            else:
                copy = self._add_copy(weight, SeparatedWeight(name, weight.name or "", ()))
                for node in nodes:
                    assert node.graph is not None
                    node.outputs[0].replace_all_uses_with(copy)
                    node.graph.remove(node, safe=True)
            self._separate_identities(copy, is_forced, only_statistics)

    def _is_clone(self, weight: ir.Value, uses: Sequence[Use], others: Sequence[Use]) -> bool:
        """Return True if the Identity with these `uses` is a separate parameter from `weight`, which `others` read.

        Constant folding also creates an Identity for the transposed matrix of a layer that is called twice.
        """
        if self._provenance.is_parameter:  # this exporter writes an Identity for the module's own copies
            return False
        if get_fill_value(weight) is not None:
            return True
        if self._is_shared_layer(uses, others):
            return False
        may_be_folded = self._provenance.is_pytorch and all(index == 1 for _, index in uses)
        if may_be_folded and all(node.op_type == "MatMul" and not _find_bias(node) for node, _ in uses):
            self.ambiguous[weight.name or ""] = "several layers without a bias read it"
            return False
        return True

    def _separate_by_metadata(self, weight: ir.Value) -> None:
        name = weight.name or ""
        is_uniform = get_fill_value(weight) is not None
        groups: dict[tuple[str, ...], list[Use]] = {self.origins[name]: []}
        for node, index in weight.uses():
            if (origins := self._provenance.find_module_tensors(node, index)) is None:
                origins = self.origins[name]
            is_merged = self._stored_origins.isdisjoint(origins) and (bool(origins) or is_uniform)
            groups.setdefault(origins if is_merged else self.origins[name], []).append((node, index))
        for origins, uses in list(groups.items())[1:]:
            copy = self._redirect_uses(weight, uses, origins[0] if origins else name)
            self.origins[copy.name or ""] = origins

    def _separate_by_structure(self, weight: ir.Value) -> None:
        """Separate initializers that a tool merged without metadata. Only untrained, uniform weights are equal."""
        if len(find_uses(weight)) < 2 or get_fill_value(weight) is None:
            return
        if self._provenance.is_parameter and get_tensor(weight).size == 1:
            # A literal, into which the exporter may have merged a folded parameter.
            self.origins[weight.name or ""] = ()
            self._separate_by_metadata(weight)
            return
        fixed = [use for use in weight.uses() if _is_fixed(use)]
        if fixed and len(fixed) < len(weight.uses()) and get_tensor(weight).size > 1:
            self._redirect_uses(weight, fixed, weight.name or "")
        by_matrix = defaultdict(list)
        for use in weight.uses():
            by_matrix[frozenset(self._find_matrix(*final) for final in resolve_use(*use))].append(use)
        if all(len(matrices) == 1 and None not in matrices for matrices in by_matrix):
            self._separate_groups(weight, list(by_matrix.values()))
            return
        layers = [use for use in find_uses(weight) if self._is_layer(use[0])]
        if any(a[0] is not b[0] and self._can_run_together([a], [b]) for a, b in combinations(layers, 2)):
            self.ambiguous[weight.name or ""] = "its elements are all equal, and several layers read it"

    def _separate_all_uses(self, weight: ir.Value) -> None:
        """Give each use its own weight. An If's branches have the same layers, so their uses are paired in order."""
        groups: list[list[Use]] = []
        for use in weight.uses():
            if len({node for node, _ in resolve_use(*use)}) > 1:
                raise InputError(
                    f"--untie cannot separate '{weight.name}': layers share it through {describe_node(use.node)}.\n"
                    "Give --parameter or --freeze for it."
                )
            if group := next((group for group in groups if not self._can_run_together(group, [use])), None):
                group.append(use)
            elif any(resolve_use(*use)):
                groups.append([use])
        self._separate_groups(weight, groups)

    def _separate_groups(self, weight: ir.Value, groups: Sequence[Sequence[Use]]) -> None:
        """Give each group of uses but the first a copy of `weight`."""
        for uses in groups[1:]:
            self._redirect_uses(weight, uses, weight.name or "")

    def _redirect_uses(self, weight: ir.Value, uses: Sequence[Use], preferred_name: str) -> ir.Value:
        consumers = tuple((node.outputs[0].name or "", index) for node, index in uses)
        if any(output not in self._stored_outputs for output, _ in consumers):
            raise InputError(
                f"'{weight.name}' holds several merged weights, which cannot be separated inside a function.\n"
                f"Export the model without functions, or give --parameter {weight.name} to keep it as one."
            )
        copy = self._add_copy(weight, SeparatedWeight(self._create_name(preferred_name), weight.name or "", consumers))
        for node, index in uses:
            node.replace_input_with(index, copy)
        return copy

    def _add_copy(self, weight: ir.Value, edit: SeparatedWeight) -> ir.Value:
        tensor = get_tensor(weight)
        # An initializer's tensor takes the name of its value, so the two cannot share one tensor object.
        alias = ir.LazyTensor(lambda: tensor, tensor.dtype, ir.Shape(tensor.shape.numpy()), name=edit.name)
        alias.meta.update(tensor.meta)
        copy = ir.val(edit.name, tensor.dtype, alias.shape, const_value=alias)
        self._program.model.graph.initializers.add(copy)
        self._weights[edit.name] = copy
        self.separated.append(edit)
        if edit.source in self.origins:
            self.origins[edit.name] = self.origins[edit.source]
        return copy

    def _create_name(self, preferred: str) -> str:
        name, suffix = preferred, 0
        while name in self._name_counts:
            name = f"{preferred}.{(suffix := suffix + 1)}"
        self._name_counts[name] = 1
        return name

    # Structure

    def _can_run_together(self, first: Sequence[Use], second: Sequence[Use]) -> bool:
        """Return False if each use in `first` and each in `second` lie in different bodies, as in an If's branches."""
        graphs = [{node.graph for node, _ in uses if node.graph is not None} for uses in (first, second)]
        return any(a in self._scopes[b] or b in self._scopes[a] for a in graphs[0] for b in graphs[1])

    def _is_shared_layer(self, first: Sequence[Use], second: Sequence[Use]) -> bool:
        """Return True for an embedding and its output projection, and for products that have the same bias."""
        for tables, products in ((first, second), (second, first)):
            if any(is_lookup(*use) for use in tables) and all(node in self._products for node, _ in products):
                return True
        biases = [{_find_bias(node) for node, _ in uses if node in self._products} for uses in (first, second)]
        return any(biases[0] & biases[1])

    def _is_table(self, weight: ir.Value) -> bool:
        return any(is_lookup(*use) for use in find_uses(weight))

    def _is_layer(self, node: ir.Node) -> bool:
        return node in self._products or is_normalization(node) or node.op_type in ("Add", "Mul", "PRelu", "Gather")

    def _find_matrix(self, node: ir.Node, index: int) -> ir.Value | None:
        """Return the matrix of the product whose bias is input `index` of `node`."""
        product = get_other_operand(node, index).producer() if node.op_type == "Add" else node if index == 2 else None
        if product not in self._products or not product.inputs[1]:
            return None
        matrix = find_source(product.inputs[1])
        return matrix if matrix.is_initializer() and get_fill_value(matrix) is None else None


def _get_statistic_key(node: ir.Node, index: int) -> Hashable:
    """Return the layer's scale and `index` if input `index` of `node` is a running statistic, and else None."""
    return (node.inputs[1] and find_source(node.inputs[1]), index) if is_running_statistic(node, index) else None


def _find_transposition(first: ir.Value, second: ir.Value) -> bool | None:
    """Return False if the weights are equal in the narrower type, True if they are when transposed, and else None."""
    return next((is_transposed for is_transposed in (False, True) if _are_equal(first, second, is_transposed)), None)


def _are_equal(first: ir.Value, second: ir.Value, is_transposed: bool = False) -> bool:
    """Compare the first rows before the full weights, so that pairs of unequal layers are cheap."""
    a, b = (get_tensor(weight).numpy() for weight in (first, second))
    if is_transposed and a.ndim != 2:
        return False
    a, dtype = a.T if is_transposed else a, min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
    return a.shape == b.shape and all(
        np.array_equal(a[rows].astype(dtype, copy=False), b[rows].astype(dtype, copy=False))
        for rows in (slice(_CORNER_SIZE), slice(None))
    )


def _find_bias(product: ir.Node) -> ir.Value | None:
    """Return the vector that is added to the product's result. An Identity of a bias is another bias."""
    addition = find_only_use(product.outputs[0], "Add")
    bias = product.inputs[2] if len(product.inputs) > 2 else addition and get_other_operand(*addition)
    source = bias and find_source(bias)
    return bias if source and source.is_initializer() and count_non_unit_dims(source) <= 1 else None


def _is_fixed(use: Use) -> bool:
    roles = [get_fixed_role(*final) for final in resolve_use(*use)]
    return bool(roles) and all(role not in (None, ARITHMETIC) for role in roles)
