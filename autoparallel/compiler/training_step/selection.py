"""Selects the trained weights: by the user's flags, else by the exporter's metadata, else by the graph's structure."""

import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

import onnx_ir as ir

from autoparallel.autodiff.registry import ARITHMETIC
from autoparallel.compiler.training_step.constants import PLACEHOLDERS, Ambiguous, Role, StructuralClassifier
from autoparallel.compiler.training_step.options import TrainingOptions
from autoparallel.compiler.training_step.provenance import Provenance
from autoparallel.compiler.training_step.weight_sharing import ParameterSharing
from autoparallel.compiler.training_step.weight_uses import get_fill_value, is_normalization
from autoparallel.errors import InputError, suggest_name
from autoparallel.ir import Program

TRAINED_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)
_BUFFERS = "buffers of the module"
_LOSSLESS_EXPORT = "torch.onnx.export(dynamo=True, optimize=False)"
_MAX_REPORTED = 5  # ambiguous weights in one error


def match_patterns(
    patterns: Sequence[str], names: Collection[str], flag: str, description: str = "float weight"
) -> set[str]:
    """Return the `names` that match any of `patterns`. Raise InputError, naming `flag`, if one has no match."""
    result: set[str] = set()
    for pattern in patterns:
        if not (matches := match_pattern(pattern, names)):
            raise InputError(f"{flag} '{pattern}' matches no {description}. {suggest_name(pattern, names)}")
        result |= matches
    return result


def match_pattern(pattern: str, names: Collection[str]) -> set[str]:
    """Return `pattern` if it is one of `names`, and else the names that match it as a glob."""
    return {pattern} if pattern in names else {name for name in names if fnmatchcase(name, pattern.strip())}


def select_frozen(
    program: Program,
    weights: Mapping[str, ir.Value],
    options: TrainingOptions,
    provenance: Provenance,
    sharing: ParameterSharing,
) -> dict[str, str]:
    """Return the `weights` that get no gradient, each with the reason. Raise InputError if one is ambiguous.

    `--trainable` replaces the default selection, `--parameter` adds to either, and `--freeze` overrides all of them.
    """
    aliases = {name: name for name in weights}
    aliases |= {tie.name: tie.source for tie in sharing.tied if tie.source in weights}

    def match_weights(patterns: Sequence[str], flag: str) -> set[str]:
        return {aliases[name] for name in match_patterns(patterns, aliases, flag)}

    trainable = match_weights(options.trainable, "--trainable")
    declared, excluded = match_weights(options.parameters, "--parameter"), match_weights(options.freeze, "--freeze")
    undecided = {name: weight for name, weight in weights.items() if name not in trainable | declared}
    roles: dict[str, Role] = dict.fromkeys(undecided, "not named by --trainable")
    if not trainable:
        stored_names = {weight: sharing.get_stored_name(name) for name, weight in weights.items()}
        constant_nodes = {weight for weight, name in stored_names.items() if name in provenance.constant_nodes}
        classifier = StructuralClassifier(program, list(weights.values()), constant_nodes, provenance)
        roles = {name: _classify(weight, sharing, provenance, classifier) for name, weight in undecided.items()}
    roles |= dict.fromkeys(sorted(excluded), "frozen by --freeze")
    _check_roles_are_known(roles, sharing.ambiguous)
    return {name: role for name, role in roles.items() if isinstance(role, str)}


def describe_sharing(sharing: ParameterSharing, trained: Collection[str]) -> Iterator[str]:
    """Yield a note for each way in which the `trained` weights differ from the file's initializers."""
    if ties := [tie for tie in sharing.tied if tie.source in trained]:
        more = f" The same holds for {len(ties) - 1} more." if ties[1:] else ""
        yield (
            f"'{ties[0].name}' is a copy of '{ties[0].source}', so they train as one weight.{more} "
            "--untie trains them separately."
        )
    if copies := [copy for copy in sharing.separated if copy.name in trained]:
        more = f" and {len(copies) - 1} more" if copies[1:] else ""
        yield (
            f"'{copies[0].name}'{more} had been merged with an equal weight, such as '{copies[0].source}'. "
            "Each trains separately, and is an initializer of the export. --parameter keeps a weight as one."
        )


def describe_removed_biases(program: Program, provenance: Provenance, weights: Collection[str]) -> Iterator[str]:
    """Yield a note if the exporter removed biases of the module, which are then not among `weights`."""
    biases = dict.fromkeys(map(provenance.find_removed_bias, program.model.graph.all_nodes()))
    if removed := [name for name in biases if name and name not in weights]:
        more = f" and {len(removed) - 1} more" if removed[1:] else ""
        yield (
            f"'{removed[0]}'{more} cannot be trained, because the exporter removed each bias that held only zeros. "
            f"{_LOSSLESS_EXPORT} keeps them."
        )


def _classify(
    weight: ir.Value, sharing: ParameterSharing, provenance: Provenance, classifier: StructuralClassifier
) -> Role:
    origins = sharing.origins.get(weight.name or "")
    if origins is not None:
        if any(provenance.is_parameter[origin] for origin in origins):
            return None
        return _BUFFERS if origins else ARITHMETIC
    if provenance.is_parameter and get_fill_value(weight) is not None:
        uses = weight.uses()
        if all(is_normalization(node) and provenance.find_module_tensors(node, index) == () for node, index in uses):
            return PLACEHOLDERS
    return classifier.classify(weight)


def _check_roles_are_known(roles: Mapping[str, Role], maybe_merged: Mapping[str, str]) -> None:
    ambiguities = []
    for name, role in roles.items():
        argument = shlex.quote(name)
        if isinstance(role, Ambiguous):
            ambiguities.append(
                f"whether '{name}' is a parameter or a constant: {role.reason}.\n"
                f"Give --parameter {argument} to train it, or --freeze {argument}."
            )
        elif role is None and name in maybe_merged:
            ambiguities.append(
                f"whether '{name}' is one parameter or several that were merged: {maybe_merged[name]}.\n"
                f"Give --parameter {argument} to train it as one, --untie {argument} for one each, "
                f"or --freeze {argument}."
            )
    if ambiguities:
        lines = [f"the file does not say {ambiguity}" for ambiguity in ambiguities[:_MAX_REPORTED]]
        if len(ambiguities) > _MAX_REPORTED:
            lines.append(f"{len(ambiguities) - _MAX_REPORTED} more weights are ambiguous. The flags take globs.")
        lines.append(f"--trainable resolves all of them, and so does an export by {_LOSSLESS_EXPORT}.")
        raise InputError("\n".join(lines))
