"""What a call would do, without doing it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from falchion.codegen.edits import survey
from falchion.codegen.program import Program
from falchion.core.config import Config
from falchion.core.convolution import CHANNELS_FIRST, Convolution
from falchion.core.problem import Problem, ProblemList, problems_in
from falchion.devices import edits
from falchion.ops.arguments import read_arguments
from falchion.ops.dispatch import choose_stream, prepared_call
from falchion.ops.operator import Operator

_NO_KERNEL = "the cpu device computes with NumPy and runs no kernel"


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    device: str
    config: Config | None  # None on the cpu device.
    reason: str  # Why this config.
    copies: tuple[str, ...]  # A sentence on each copy that is made.
    problem: Problem | ProblemList
    program: Program | None

    @property
    def source(self) -> str:
        """The generated C++ of the main kernel."""
        return self.program.source if self.program else ""

    @property
    def edits(self) -> dict[Path, bool]:
        """Each edited header under FALCHION_KERNEL_PATH, and whether the call uses it."""
        return {path: not reason for path, reason in edits.usage(survey(), self.device, self.program).items()}

    def __repr__(self) -> str:
        first, *others = problems_in(self.problem)
        label, (a, b) = "groups" if first.groups else "matmul", first.operation.operands
        if isinstance(convolution := first.operation, Convolution):
            label = convolution.kind
            if convolution.channels_first:
                a, b = a.permuted(CHANNELS_FIRST), b.permuted(CHANNELS_FIRST)
        elif others:
            label = f"1 of {1 + len(others)}"
        rows = [(label, f"{a.dtype} {a.shape} x {b.dtype} {b.shape}"), ("device", self.device)]
        rows += [("config", repr(self.config)), ("reason", self.reason)]
        if self.program:
            rows += [("kernels", ", ".join(launch.name for launch in self.program.launches) or "none")]
            rows += [("workspace", f"{self.program.workspace_bytes:,} bytes")]
        rows += [("copy", copy) for copy in self.copies] or [("copies", "none")]
        found = survey()
        for path, reason in edits.usage(found, self.device, self.program).items():
            rows += [("edit", f"{path} is not used: {reason}" if reason else f"{path} is used")]
        rows += [("warning", warning) for warning in found.warnings]
        if edits.needs_reload(found):
            rows += [("warning", "kernels that were loaded before the edits changed stay until fl.reload()")]
        return "\n".join(f"{label:<11}{text}" for label, text in rows)


def explain(function: Callable[..., Any] | Operator, *operands: Any, **keywords: Any) -> Explanation:
    """What `function(*operands, **keywords)` would run, and why. Nothing is compiled or launched.

    `function` is `matmul`, `grouped_matmul`, a convolution or a plan's `run`.
    """
    request = read_arguments(function, operands, keywords).request()
    choice, program = request.generate()
    config, reason = (choice.config, choice.reason) if choice else (None, _NO_KERNEL)
    place = "the GPU" if request.gpu is not None else "a buffer with aligned elements in native byte order"
    staged = [
        f"{request.names[slot]} is copied {'to' if slot < request.first_output else 'from'} {place}"
        for slot in request.staged
    ]
    copies = (*staged, *(program.copies if program else ()))
    return Explanation(request.device, config, reason, copies, request.problem, program)


def stream_of(function: Callable[..., Any] | Operator, *operands: Any, **keywords: Any) -> int:
    """The stream on which this call would be queued now."""
    given = read_arguments(function, operands, keywords)
    return choose_stream(prepared_call(given.signature, given.functions), given.loans, given.stream)[0]
