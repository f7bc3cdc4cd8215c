"""The manifest's record of a state: an input that an output replaces in the next step, such as a KV cache."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from autoparallel.formats.json_decoding import Natural

if TYPE_CHECKING:
    from autoparallel.formats.manifest import Manifest

PAST_PREFIX, PRESENT_PREFIX = "past_key_values.", "present."
"""The prefixes of a cache's input and output names in the exports of Optimum and onnxruntime-genai."""

type StateStorage = Literal["dense", "ragged", "sliding"]


@dataclass(frozen=True)
class StateSpec:
    """One state of a model.

    Attributes:
        input: The name of the input that takes the state.
        output: The name of the output that returns its next value.
        shape: The input's global shape, in which a symbolic head size is replaced by the output's static size.
        batch_axis: The axis of the rows, or None if the state has no dynamic batch dim.
        growing_axes: The dynamic axes whose size a step may change: one for a KV cache, and none for a recurrent
            state or an encoder's keys. There are several only if the model's declared shapes are ambiguous.
        storage: "dense" if a mask hides the padding. "ragged" if each row's tokens are stored from index 0 (see
            `RaggedAttention`), and "sliding" if such a cache also evicts its oldest entries.
    """

    input: str
    output: str
    shape: tuple[Natural | str, ...] | None
    batch_axis: Natural | None
    growing_axes: tuple[Natural, ...]
    storage: StateStorage = "dense"


def get_present_name(input_name: str) -> str:
    """Return the conventional name of the output that updates the cache `input_name`."""
    return PRESENT_PREFIX + input_name.removeprefix(PAST_PREFIX)


def find_named_caches(manifest: Manifest) -> dict[str, str]:
    """Return a map from input names to output names for the caches that follow Optimum's naming convention."""
    outputs = {spec.name for spec in manifest.outputs}
    names = (spec.name for spec in manifest.inputs if spec.name.startswith(PAST_PREFIX))
    return {name: get_present_name(name) for name in names if get_present_name(name) in outputs}
