"""The GPU that a kernel is built for."""

from dataclasses import dataclass, field

from falchion.core.errors import ArgumentError


@dataclass(frozen=True)
class Target:
    capability: int  # 90 for compute capability 9.0
    sm_count: int
    shared_bytes: int  # The most that one CTA can opt into.
    l2_bytes: int
    clock_hz: float
    memory_bytes_per_second: float
    name: str = field(default="", compare=False)  # The key of tuning records. A typical one has none.

    @property
    def arch(self) -> str:
        """The compiler's name for it. wgmma exists in sm_90a alone."""
        return "sm_90a" if self.has_wgmma else f"sm_{self.capability}"

    @property
    def has_wgmma(self) -> bool:
        return self.capability == 90

    @property
    def has_clusters(self) -> bool:
        """And with them programmatic dependent launch."""
        return self.capability >= 90


# A cluster must lie within one GPC.
GPC_SMS = 16
# A tensor map has five axes, and a matrix takes two.
MAX_TMA_BATCH_AXES = 3


def gpcs_among(sm_count: int) -> float:
    """Cards differ, but have about 120 SMs of 132 in GPCs of 16."""
    return sm_count * 120 / 132 / GPC_SMS


_KIB, _MIB = 2**10, 2**20
# One card of each architecture, to compile for or emulate when there is no GPU to ask.
TYPICAL = {
    70: Target(70, 80, 96 * _KIB, 6 * _MIB, 1.53e9, 0.90e12),  # V100
    75: Target(75, 40, 64 * _KIB, 4 * _MIB, 1.59e9, 0.32e12),  # T4
    80: Target(80, 108, 163 * _KIB, 40 * _MIB, 1.41e9, 2.04e12),  # A100
    86: Target(86, 82, 99 * _KIB, 6 * _MIB, 1.70e9, 0.94e12),  # RTX 3090
    89: Target(89, 128, 99 * _KIB, 72 * _MIB, 2.52e9, 1.01e12),  # RTX 4090
    90: Target(90, 132, 227 * _KIB, 50 * _MIB, 1.98e9, 3.35e12),  # H100
    100: Target(100, 148, 227 * _KIB, 126 * _MIB, 1.97e9, 7.70e12),  # B200
    120: Target(120, 170, 99 * _KIB, 96 * _MIB, 2.41e9, 1.79e12),  # RTX 5090
}


def typical_target(capability: int) -> Target:
    if capability not in TYPICAL:
        raise ArgumentError(f"the compute capability is {capability!r}; expected one of {list(TYPICAL)}")
    return TYPICAL[capability]
