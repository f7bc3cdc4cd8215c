"""Prepares a model for training before the source passes: keeps only the loss's output, and selects the weights."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from autoparallel.compiler.training_step import selection, statistics
from autoparallel.compiler.training_step.adapter_targets import select_layers
from autoparallel.compiler.training_step.adapters import add_adapters, find_linear_layers
from autoparallel.compiler.training_step.losses import add_loss_input, parse_loss, stabilize_loss
from autoparallel.compiler.training_step.opset_upgrade import fold_computed_axes, upgrade_opset
from autoparallel.compiler.training_step.options import TrainingOptions
from autoparallel.compiler.training_step.provenance import Provenance
from autoparallel.compiler.training_step.source import SourceModel
from autoparallel.compiler.training_step.statistics import RunningStatistics
from autoparallel.compiler.training_step.weight_sharing import ParameterSharing
from autoparallel.compiler.training_step.weight_uses import get_tensor
from autoparallel.errors import InputError
from autoparallel.formats.training import AdapterSpec, LossSpec, SeparatedWeight, TiedWeight
from autoparallel.ir import Program
from autoparallel.ir.initializers import are_tensors_equal
from autoparallel.ir.tensor_protos import collect_named_tensors
from autoparallel.onnx_graph.traversal import get_model_graphs
from autoparallel.plan.states import find_states

_UNNAMED = "tensors that the file has under no name of their own"
_LORA_BASE = "the base of the adapters"
_QUANTIZED = "quantized weights, which only --lora can adapt"
_UPDATED_STATISTICS = "running statistics, updated from each batch"


@dataclass(frozen=True)
class PreparedModel:
    source: SourceModel
    options: TrainingOptions
    loss: LossSpec
    trained: Mapping[str, tuple[int, ...]]  # each trained weight's shape, by its name in the source model
    frozen: Mapping[str, str]  # the reason that each other weight is not trained
    sizes: Mapping[str, int]  # the element count of each trained or frozen weight
    adapters: tuple[AdapterSpec, ...]
    empty_caches: Mapping[str, tuple[int | str, ...]]  # the shapes of optional inputs; a str is a dim's symbol
    notes: tuple[str, ...]
    separated: tuple[SeparatedWeight, ...]
    tied: tuple[TiedWeight, ...]
    statistics: tuple[RunningStatistics, ...]
    untracked_batch_norms: tuple[str, ...]

    @property
    def statistic_names(self) -> list[str]:
        return [name for layer in self.statistics for name in (layer.mean, layer.variance)]


def prepare_model(program: Program, source: SourceModel, options: TrainingOptions) -> PreparedModel:
    """Rewrite the forward pass `program` in place for training, and return what was selected."""
    upgrade_opset(program)
    statistics.restore_training_mode(program)
    fold_computed_axes(program)
    caches = find_states(program)
    static_dims = _find_static_cache_dims(program, caches)
    loss = parse_loss(options.loss, program)
    graph, provenance = program.model.graph, Provenance.read(source.proto)
    weights, unnamed = _hoist_weights(program, collect_named_tensors(source.proto))
    # Before the other outputs are removed: the export has their consumers too.
    sharing = ParameterSharing(program, weights, source.proto, provenance)
    _restore_sharing(sharing, weights, options)
    graph.outputs[:] = [next(value for value in graph.outputs if value.name == loss.output)]
    program.main_block.remove_dead_nodes(())
    weights, unnamed = ({name: value for name, value in group.items() if value.uses()} for group in (weights, unnamed))
    add_loss_input(program, loss)
    program.invalidate_facts()
    excluded = {name for pattern in options.freeze for name in selection.match_pattern(pattern, weights)}
    batch_norms, untracked_batch_norms = statistics.find_running_statistics(program, weights, excluded)
    statistic_names = [name for layer in batch_norms for name in (layer.mean, layer.variance)]
    quantized = _get_quantized_sizes(program)
    sizes = {name: get_tensor(value).size for name, value in (weights | unnamed).items()} | quantized
    frozen = dict.fromkeys(unnamed, _UNNAMED) | dict.fromkeys(quantized, _LORA_BASE if options.lora else _QUANTIZED)
    adapters: list[AdapterSpec] = []
    if options.lora is None:
        frozen |= selection.select_frozen(program, weights, options, provenance, sharing)
    else:
        layers = select_layers(program, options.trainable, options.freeze)
        adapters = add_adapters(program, layers, options.lora, options.lora_alpha, set(weights.values()))
        _check_exportable(adapters, source)
        frozen |= dict.fromkeys(weights, _LORA_BASE)
        weights |= {name: graph.initializers[name] for adapter in adapters for name in (adapter.down, adapter.up)}
    frozen |= dict.fromkeys(statistic_names, _UPDATED_STATISTICS)
    trained = {name: value for name, value in weights.items() if name not in frozen}
    if not trained:
        raise InputError(
            "the model has no weight to train.\n"
            "Name some with --trainable, freeze fewer, or give --lora RANK if its weights are quantized."
        )
    stabilize_loss(program, loss, trained.values())
    notes = list(selection.describe_sharing(sharing, trained))
    if options.lora is None and not options.trainable:
        notes += selection.describe_removed_biases(program, provenance, weights)
    updated = {sharing.get_stored_name(name) for name in (*trained, *statistic_names)}

    def get_cache_shape(cache: ir.Value) -> tuple[int | str, ...]:
        sizes = enumerate(program.facts.infos[cache].shape or ())
        return tuple(size if isinstance(size, int) else static_dims.get((cache, dim), str(size)) for dim, size in sizes)

    return PreparedModel(
        source,
        options,
        loss,
        {name: tuple(get_tensor(value).shape.numpy()) for name, value in trained.items()},
        frozen,
        sizes | {name: get_tensor(value).size for name, value in trained.items()},
        tuple(adapters),
        {cache.name or "": get_cache_shape(cache) for cache in caches},
        tuple(notes),
        tuple(edit for edit in sharing.separated if sharing.get_stored_name(edit.name) in updated),
        tuple(tie for tie in sharing.tied if tie.source in trained),
        tuple(batch_norms),
        tuple(untracked_batch_norms),
    )


def _restore_sharing(sharing: ParameterSharing, weights: Mapping[str, ir.Value], options: TrainingOptions) -> None:
    """Tie and separate `weights`, so that each is one parameter, one constant or one running statistic."""
    if options.lora is None:
        shared = {name for pattern in options.parameters for name in selection.match_pattern(pattern, weights)}
        sharing.restore(shared, selection.match_patterns(options.untie, weights, "--untie"))
    sharing.separate_statistics()


def _get_quantized_sizes(program: Program) -> dict[str, int]:
    layers = (layer for layer in find_linear_layers(program) if layer.weight.dtype not in selection.TRAINED_TYPES)
    return {layer.weight.name or "": layer.in_features * layer.out_features for layer in layers}


def _find_static_cache_dims(program: Program, caches: Mapping[ir.Value, ir.Value]) -> dict[tuple[ir.Value, int], int]:
    """Return the static sizes of the caches' next values. An exporter may declare an input's head size as a symbol."""
    infos = program.facts.infos
    shapes = ((old, infos[new].shape or ()) for old, new in caches.items())
    return {(old, dim): size for old, shape in shapes for dim, size in enumerate(shape) if isinstance(size, int)}


def _hoist_weights(program: Program, stored_names: Collection[str]) -> tuple[dict[str, ir.Value], dict[str, ir.Value]]:
    """Move the float weights of subgraphs to the main graph, merging equal ones that have the same name.

    Return those, and the weights that cannot be trained because the file has no unique name for them. Both are by name.
    """
    main = program.model.graph
    by_name: dict[str, list[ir.Value]] = defaultdict(list)
    for value in program.values():
        by_name[value.name or ""].append(value)
    weights: dict[str, ir.Value] = {}
    unnamed = {}
    for name, (first, *others) in by_name.items():
        tensor = first.const_value
        is_float = tensor is not None and tensor.dtype in selection.TRAINED_TYPES
        if not first.is_initializer() or tensor is None or not is_float or not tensor.size:
            continue
        are_identical = all(other.is_initializer() and are_tensors_equal(tensor, get_tensor(other)) for other in others)
        if name not in stored_names or not are_identical:
            unnamed[name] = first
            continue
        for instance in (first, *others):
            assert instance.graph is not None
            del instance.graph.initializers[name]
        for instance in others:
            instance.replace_all_uses_with(first)
        main.initializers.add(weights.setdefault(name, first))
    return weights, unnamed


def _check_exportable(adapters: list[AdapterSpec], source: SourceModel) -> None:
    """Raise InputError if an export could not find an adapter's layer by the name of its result.

    The name may be inside a function, or occur in another branch too.
    """
    nodes = (node for graph in get_model_graphs(source.proto) for node in graph.node)
    producer_counts = Counter(name for node in nodes for name in node.output)
    adapter_counts = Counter(adapters)
    for adapter in adapters:
        if not adapter.merges_into and producer_counts[adapter.result] != adapter_counts[adapter]:
            weight = shlex.quote(adapter.down.rpartition(".lora_down")[0])
            raise InputError(
                f"an export could not insert the adapter for '{adapter.result}': the name is hidden or not unique.\n"
                f"Give --freeze {weight}, or export the model without functions."
            )
