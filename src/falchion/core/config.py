"""How a problem is run."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from falchion.core.errors import ConfigError

FAMILY_NAMES = ("sm90", "sm80", "sm75", "sm70", "simt")
DIRECT = "direct"  # The family that runs convolutions with narrow groups, and not as a GEMM.
SCHEDULES = ("cooperative", "pingpong")


@dataclass(frozen=True, kw_only=True, repr=False)
class Config:
    """Kernel choices. A field left as None is chosen by the cost model; any other is honoured or refused.

    family     "sm90" (TMA and wgmma), "sm80" (cp.async and mma.sync), "sm75" and "sm70" (Turing's and
               Volta's tensor cores) or "simt" (no tensor cores);
               for depthwise convolutions and narrow groups also "direct", whose tile is lines and channels
    tile       (m, n, k): the part of the result that a CTA computes, and the step along K
    stages     how many steps of operands shared memory holds
    cluster    (m, n): CTAs that share their loads by multicast; sm90 only
    schedule   "cooperative" warps share a tile, "pingpong" warpgroups take turns; sm90 only
    split_k    the most parts that each tile's K is split into
    stream_k   whether the last, partial wave of tiles is split along K to fill the GPU
    swap       whether the kernel computes the transpose, so that `tile` and `cluster` read (n, m)
    band       how many rows of clusters are swept together, for reuse in L2
    """

    family: str | None = None
    tile: tuple[int, int, int] | None = None
    stages: int | None = None
    cluster: tuple[int, int] | None = None
    schedule: str | None = None
    split_k: int | None = None
    stream_k: bool | None = None
    swap: bool | None = None
    band: int | None = None

    def __post_init__(self) -> None:
        choices = {
            "family": (*FAMILY_NAMES, DIRECT),
            "schedule": SCHEDULES,
            "stream_k": (False, True),
            "swap": (False, True),
        }
        lengths = {"tile": 3, "cluster": 2}
        for name, value in self.given().items():
            if name in choices:
                if not isinstance(value, str | bool) or value not in choices[name]:
                    raise ConfigError(f"{name} is {value!r}; expected one of {choices[name]}")
            elif name in lengths:
                if not isinstance(value, tuple | list) or len(value) != lengths[name]:
                    raise ConfigError(f"{name} is {value!r}; expected {lengths[name]} positive integers")
                object.__setattr__(self, name, tuple(_positive(f"a side of {name}", side) for side in value))
            else:
                object.__setattr__(self, name, _positive(name, value))

    def given(self) -> dict[str, Any]:
        """The fields that are not None."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def brief(self) -> str:
        """For tables: without the fields that ask for nothing."""
        words = []
        for name, value in self.given().items():
            text = "x".join(map(str, value)) if isinstance(value, tuple) else str(value)
            if name in ("family", "tile", "schedule"):
                words.append(text)
            elif value is True:
                words.append(name)
            elif value not in (False, 1, (1, 1)):
                words.append(f"{name}={text}")
        return " ".join(words)

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in self.given().items())})"


def _positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not 0 < value < 2**16:
        raise ConfigError(f"{name} is {value!r}; expected an integer from 1 to 65535")
    return int(value)
