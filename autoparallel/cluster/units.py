"""Parses and formats sizes, rates and times with units."""

import math
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass

from autoparallel.errors import InputError

_DECIMAL = {prefix: 1e3**power for power, prefix in enumerate(["", *"kmgtp"])}
_BINARY = {f"{prefix}i": 1024.0**power for power, prefix in enumerate("kmgtp", 1)}
_NUMBER_WITH_UNIT = re.compile(r"((?:[0-9]{1,30}(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]{1,2})?)\s*([^0-9.,]*)")


@dataclass(frozen=True)
class Quantity:
    example: str
    units: Mapping[str, float]  # lowercase unit -> scale factor
    unitless_range: tuple[float, float]  # a number without a unit must be in this range, or a unit was forgotten

    def parse(self, raw_value: object, subject: str) -> float:
        """Return `raw_value` in base units. `subject` names the option or key in error messages."""
        text = unicodedata.normalize("NFKC", str(raw_value)).strip()
        if "gbit/s" in self.units:  # case matters only here: Gb is bits, and GB is bytes
            if re.search("[kmgt]b(/s|ps)", text):
                raise InputError(f"{subject}, {raw_value!r}, may be bits or bytes: write Gbit/s or GB/s")
            text = re.sub("(?<=[KMGT])b(?=/s|ps)", "bit", text)
        match = _NUMBER_WITH_UNIT.fullmatch(text.lower())
        if not match or (match[2] and match[2] not in self.units):
            raise InputError(f'cannot read {subject}, {raw_value!r}: write it like "{self.example}"')
        if not match[2] and not self.unitless_range[0] <= float(match[1]) <= self.unitless_range[1]:
            raise InputError(f'{subject}, {raw_value!r}, needs a unit: write it like "{self.example}"')
        value = float(match[1]) * self.units.get(match[2], 1)
        if not value and self.unitless_range[0]:
            raise InputError(f"{subject} must be more than 0")
        return value


def _build_units(prefixes: Mapping[str, float], *names: str, scale: float = 1) -> dict[str, float]:
    return {prefix + name: factor * scale for prefix, factor in prefixes.items() for name in names}


SIZE = Quantity(
    "8 GiB",
    # A letter alone is binary, as it is for Docker, Slurm and the JVM.
    _build_units(_DECIMAL | _BINARY, "b") | _BINARY | {prefix[0]: factor for prefix, factor in _BINARY.items()},
    (2**20, math.inf),
)
BANDWIDTH = Quantity(
    "25 GB/s",
    _build_units(_DECIMAL | _BINARY, "b/s", "bps") | _build_units(_DECIMAL, "bit/s", "bitps", scale=1 / 8),
    (1e6, math.inf),
)
FLOPS = Quantity("19.5 TFLOP/s", _build_units(_DECIMAL, "flop/s", "flops"), (1e6, math.inf))
TIME = Quantity("100 us", {"s": 1, "ms": 1e-3, "us": 1e-6, "\N{GREEK SMALL LETTER MU}s": 1e-6, "ns": 1e-9}, (0, 0.1))


def format_size(byte_count: float) -> str:
    """Format `byte_count` with a binary unit. It is rounded up, so that the result suffices as a limit."""
    power = min(int(math.log2(max(byte_count, 1)) // 10), 4)
    return f"{math.ceil(byte_count / 1024**power * 100) / 100:g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def format_rate(rate: float, unit: str) -> str:
    power = min(max(int(math.log10(rate) // 3), 0), 4)
    return f"{rate / 1e3**power:.4g} {('', 'K', 'M', 'G', 'T')[power]}{unit}/s"


def format_latency(seconds: float) -> str:
    return f"{seconds * 1e6:.4g} us"
