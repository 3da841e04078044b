"""The emulator behind the interface that all devices share."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, replace

from falchion.codegen.program import Program
from falchion.core.target import Target, typical_target
from falchion.core.tensor import WORKSPACE
from falchion.devices import edits
from falchion.devices.emulator.compiler import find_compiler
from falchion.devices.emulator.launch import EmulatedLaunch

# So few SMs that persistent CTAs take several tiles each, even in small problems.
SM_COUNT = 4
_POISON = 0xFF  # NaN in every float type.


@dataclass
class EmulatedProgram:
    launches: tuple[EmulatedLaunch, ...]
    workspace_bytes: int

    def __call__(self, pointers: Sequence[int], scalars: Sequence[float], stream: int) -> None:
        if self.workspace_bytes:
            ctypes.memset(pointers[WORKSPACE], _POISON, self.workspace_bytes)
        for launch in self.launches:
            launch(pointers, scalars)


def emulated_target(capability: int) -> Target:
    return replace(typical_target(capability), sm_count=SM_COUNT, name=f"emulator:sm{capability}")


class EmulatorDevice:
    """Poses as a GPU of this compute capability. Pointers are host addresses, and streams are ignored."""

    def __init__(self, capability: int) -> None:
        self.name = "emulator" if capability == 90 else f"emulator:sm{capability}"
        self.target = emulated_target(capability)
        self._compiler = find_compiler()

    def prepare(self, problem: object, program: Program | None) -> EmulatedProgram:
        assert program
        return self.load(program)

    def load(self, program: Program) -> EmulatedProgram:
        edits.report(self.name, program)
        launches = (EmulatedLaunch(launch, self.target, self._compiler) for launch in program.launches)
        return EmulatedProgram(tuple(launches), program.workspace_bytes)
