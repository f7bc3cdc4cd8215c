"""Pairs outputs with the inputs that they feed in the next step, and checks that both have the same placement."""

import re
import shlex
from collections.abc import Collection, Hashable, Iterator, Mapping

from autoparallel.errors import InputError
from autoparallel.formats.manifest import IOSpec, Manifest, get_io_layout
from autoparallel.formats.model_io import check_known_names
from autoparallel.sharding import ProcessMesh


def resolve_ties(manifest: Manifest, patterns: Mapping[str, str]) -> dict[str, str]:
    """Return a map from each tied input to its output.

    `patterns` maps output patterns to input patterns. Each `*` matches the same text on both sides.
    """
    inputs, outputs = ({spec.name: spec for spec in specs} for specs in (manifest.inputs, manifest.outputs))
    ties: dict[str, str] = {}
    for output_pattern, input_pattern in patterns.items():
        for output_name, input_name in match_tie_patterns(output_pattern, input_pattern, outputs, inputs):
            if ties.setdefault(input_name, output_name) != output_name:
                raise InputError(f"Both {ties[input_name]!r} and {output_name!r} are tied to the input {input_name!r}.")
            _check_compatible(outputs[output_name], inputs[input_name], manifest.mesh)
    return ties


def match_tie_patterns(
    output_pattern: str, input_pattern: str, outputs: Collection[str], inputs: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Yield (output name, input name) for each of `outputs` that matches `output_pattern`."""
    if output_pattern.count("*") != input_pattern.count("*"):
        raise InputError(f"The patterns {output_pattern!r} and {input_pattern!r} need the same number of *.")
    pattern = re.compile("(.*)".join(map(re.escape, output_pattern.split("*"))), re.DOTALL)
    matches = [match for name in outputs if (match := pattern.fullmatch(name))]
    if not matches:
        check_known_names([output_pattern], outputs, "output")
    for match in matches:
        name = "".join(part + text for part, text in zip(input_pattern.split("*"), [*match.groups(), ""]))
        check_known_names([name], inputs, "input")
        yield match.string, name


def _check_compatible(output: IOSpec, input_spec: IOSpec, mesh: ProcessMesh) -> None:
    prefix = f"The output {output.name!r} cannot stay on the ranks as the input {input_spec.name!r}"
    if output.dtype != input_spec.dtype:
        raise InputError(f"{prefix}: it is {output.dtype}, and the input is {input_spec.dtype}.")
    if _get_placement(output, mesh) != _get_placement(input_spec, mesh):
        raise InputError(
            f"{prefix}: its layout is {output.layout}, and the input's is {input_spec.layout}.\n"
            f"Partition with one layout for both: --tie {shlex.quote(f'{output.name}={input_spec.name}')}."
        )
    if not set(input_spec.ranks) <= set(output.ranks):
        raise InputError(f"{prefix}: it is on the ranks {list(output.ranks)}, and {list(input_spec.ranks)} need it.")


def _get_placement(spec: IOSpec, mesh: ProcessMesh) -> Hashable:
    layout = get_io_layout(spec, mesh)
    return layout.placement_key if layout.split_axes else None
