"""`ProcessMesh` and the parser for its text form."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise, product
from numbers import Integral

from autoparallel.errors import InputError
from autoparallel.sharding.roles import INNER_TENSOR, SHORTHAND_ROLES, TENSOR, has_role

MAX_RANKS = 4096


@dataclass(frozen=True, init=False)
class ProcessMesh:
    """A grid of ranks with named axes. Ranks are numbered row-major: the last axis varies fastest.

    Args:
        mesh: Named sizes (`"dp=2,tp=2"` or `{"x": 2, "y": 3}`), another mesh, or up to three unnamed sizes:
            `4` means `tp=4`, `"2x2"` means `dp=2,tp=2`, and `"2x2x2"` means `pp=2,dp=2,tp=2`.

    Attributes:
        axes: The name of each axis.
        shape: The size of each axis.

    Raises:
        InputError: If `mesh` is malformed or has more than 4096 ranks.
    """

    axes: tuple[str, ...]
    shape: tuple[int, ...]

    def __init__(self, mesh: str | int | Mapping[str, int] | ProcessMesh) -> None:
        sizes = mesh if isinstance(mesh, Mapping) else _parse_mesh(str(mesh))
        for axis, size in sizes.items():
            if not re.fullmatch(r"[A-Za-z]\w*", str(axis)):
                raise InputError(f"mesh axis {axis!r} needs a name that starts with a letter")
            if not isinstance(size, Integral) or size < 1:
                raise InputError(f"mesh axis {axis} has size {size!r}; expected an integer of at least 1")
        if not sizes:
            raise InputError("a mesh needs at least one axis")
        if math.prod(sizes.values()) > MAX_RANKS:
            raise InputError(f"mesh {mesh} has more than {MAX_RANKS} ranks")
        object.__setattr__(self, "axes", tuple(sizes))
        object.__setattr__(self, "shape", tuple(map(int, sizes.values())))

    def __str__(self) -> str:
        return ",".join(f"{axis}={size}" for axis, size in self.sizes.items())

    def __repr__(self) -> str:
        return f"ProcessMesh({str(self)!r})"

    @cached_property
    def sizes(self) -> Mapping[str, int]:
        """The size of each axis, by name."""
        return dict(zip(self.axes, self.shape))

    @property
    def size(self) -> int:
        """The number of ranks."""
        return math.prod(self.shape)

    @property
    def as_requested(self) -> ProcessMesh:
        """The mesh as the user requested it: if the planner divided `tp` into `tp` and `tp_inner`, they are merged."""
        sizes = dict(self.sizes)
        if (TENSOR.name, INNER_TENSOR.name) in pairwise(self.axes):
            sizes[TENSOR.name] *= sizes.pop(INNER_TENSOR.name)
        return ProcessMesh(sizes)

    def get_group_size(self, axes: Iterable[str]) -> int:
        """Return the number of ranks in a group along `axes`: the product of their sizes."""
        return math.prod(self.sizes[axis] for axis in axes)

    def get_coordinates(self, rank: int) -> dict[str, int]:
        """Return the index of `rank` along each axis.

        Raises:
            InputError: If the mesh has no such rank.
        """
        if not 0 <= rank < self.size:
            raise InputError(f"mesh {self} has no rank {rank}")
        return {axis: rank // math.prod(self.shape[i + 1 :]) % self.shape[i] for i, axis in enumerate(self.axes)}

    def get_rank(self, coordinates: Mapping[str, int]) -> int:
        """Return the rank that has these `coordinates`, which give its index along each axis."""
        return sum(coordinates[axis] * math.prod(self.shape[i + 1 :]) for i, axis in enumerate(self.axes))

    def get_group(self, rank: int, axes: tuple[str, ...]) -> tuple[int, ...]:
        """Return the ranks whose coordinates differ from those of `rank` only along `axes`.

        Args:
            rank: Any member of the group.
            axes: The axes that the group spans. The last one varies fastest in the result.
        """
        return _compute_group(self, self.get_rank(self.get_coordinates(rank) | dict.fromkeys(axes, 0)), tuple(axes))


@lru_cache(MAX_RANKS)
def _compute_group(mesh: ProcessMesh, first_rank: int, axes: tuple[str, ...]) -> tuple[int, ...]:
    """Return the group of `first_rank`. All members share the cached result, which avoids quadratic time."""
    origin = mesh.get_coordinates(first_rank)
    all_indices = product(*(range(mesh.sizes[axis]) for axis in axes))
    return tuple(mesh.get_rank(origin | dict(zip(axes, indices))) for indices in all_indices)


def _parse_mesh(text: str) -> dict[str, int]:
    normalized = unicodedata.normalize("NFKC", text).strip().strip("()[]").strip()
    if re.fullmatch(r"[0-9]{1,9}(\s*[xX\N{MULTIPLICATION SIGN}*,]\s*[0-9]{1,9})*", normalized):
        sizes = [int(size) for size in re.findall("[0-9]+", normalized)]
        if len(sizes) > len(SHORTHAND_ROLES):
            raise InputError(f"mesh {text!r} has more than three axes, so name them: w=2,x=2,y=2,z=2")
        return {role.name: size for role, size in zip(SHORTHAND_ROLES[-len(sizes) :], sizes)}
    axis_sizes: dict[str, int] = {}
    for entry in normalized.split(","):
        match = re.fullmatch(r"\s*(\w+)\s*=\s*([0-9]{1,9})\s*", entry)
        if not match:
            raise InputError(f"cannot read the mesh {text!r}: write it as 4, 2x2 or dp=2,tp=2")
        axis = normalize_axis_name(match[1])
        if axis in axis_sizes:
            raise InputError(f"mesh {text!r} names the axis {axis} twice")
        axis_sizes[axis] = int(match[2])
    return axis_sizes


def normalize_axis_name(name: str) -> str:
    """Return `name` in lower case if it names a role, such as `TP`. Other axis names are case-sensitive."""
    return name.lower() if has_role(name.lower()) else name
