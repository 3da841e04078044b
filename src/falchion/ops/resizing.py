"""Derives a Request and its Program from those of an earlier call that differs only in its rows.

The rows are the first extent of the first operand, and of any other array that starts with as many.
That is how a server's M or batch changes. Anything unusual takes `make_request` and `Request.generate`, whose
answers these must equal.
"""

import logging
from typing import Any

from falchion import devices
from falchion.arrays import Layout
from falchion.codegen.program import Program
from falchion.codegen.rows import ROW_GRANULE, ResizableProgram, suits
from falchion.core.config import Config
from falchion.core.errors import Error
from falchion.core.gathered import Gathered
from falchion.core.memo import Memo
from falchion.core.problem import Epilogue, Matmul, Problem
from falchion.core.tensor import Tensor, ceil_div
from falchion.lowering import Lowered
from falchion.ops.overlap import overlaps_itself
from falchion.ops.request import Request, make_request
from falchion.ops.signature import RETRACE, Signature
from falchion.tuner import records
from falchion.tuner.workload import rounded_rows

MAX_TEMPLATES, MAX_PROGRAMS = 256, 2048
# The attributes of a Request that hold no size.
_SHARED = ("names", "kinds", "given", "first_output", "staged", "device", "gpu", "single", "output_slots")
_templates: Memo["_Template"] = Memo(MAX_TEMPLATES)
_programs: Memo[tuple[ResizableProgram, dict[str, str]]] = Memo(MAX_PROGRAMS)  # With the records' key.
_log = logging.getLogger("falchion")


def request_for(signature: Signature, epilogue: Any) -> Request:
    """Only for preparing a call: it may lack the traces that `make_request` leaves."""
    try:
        key, layouts = _without_rows(signature)
        template = _templates.get(key)
    except (Error, TypeError):  # `make_request` will say what is wrong.
        key = template = None
    if template and (request := template.resized(signature, layouts)):
        return request
    request = make_request(signature, epilogue)
    if key and not template and _is_general(request):
        request.template = _templates.keep(key, _Template(request))
    return request


def program_for(request: Request) -> Program | None:
    """A tuning record may tell any two sizes apart, and the log is to explain each."""
    if not request.template or len(request.layouts[0].shape) != 2 or _log.isEnabledFor(logging.INFO):
        return request.generate()[1]
    m = request.layouts[0].shape[0]
    key = request.template, devices.get_target(request.device), rounded_rows(m), ceil_div(m, ROW_GRANULE)
    if (kept := _programs.get(key)) and not records.may_have(kept[1]):
        return kept[0].resized(m)
    (choice, program), lowered = request.generate(), request.lowered
    if choice and program and isinstance(lowered, Lowered) and not choice.record:
        if lowered.main().m == m and suits(lowered, choice.config, program):
            recorded = records.key_of(lowered, request.signature.config or Config())
            _programs.keep(key, (ResizableProgram(program, m), recorded))
    return program


def forget() -> None:
    _templates.clear()
    _programs.clear()


def _without_rows(signature: Signature) -> tuple[object, list[Layout]]:
    """A key, or None, and the arrays' layouts."""
    if signature.epilogue is RETRACE or not 0 < len(signature.operator.operands) <= 3:
        return None, []
    layouts = [form[0].layout(form, "") for form in signature.forms]
    key: list[object] = [signature[:-1]]
    rows = layouts[0].shape[:1]
    for form, x in zip(signature.forms, layouts):  # noqa: B905 (a keyword doubles zip's cost)
        key += form[0].framework(form), (x.dtype, x.shape[1:], x[2:]) if x.shape[:1] == rows else x
    return tuple(key) if rows > (1,) else None, layouts


def _is_general(request: Request) -> bool:
    """Whether the rows reach nothing but the shapes of its tensors, where no other extent equals them."""
    problem, rows = request.problem, request.layouts[0].shape[0]
    if not isinstance(problem, Problem) or len(request.signature.operator.operands) < 2:
        return False
    if request.staged or not request.trace.suits_any_size:
        return False
    if any(problem.prologues) or problem.bound or problem.copies_before or problem.copies_after:
        return False
    if any(isinstance(x, Gathered) for x in problem.operation.operands):
        return False
    has_vector = request.shape != request.operation.shape
    return not (has_vector or any(x.encoding or rows in x.shape[1:] for x in request.layouts))


class _Template:
    def __init__(self, request: Request) -> None:
        assert isinstance(request.problem, Problem)
        self._type, self._shared = type(request), {name: getattr(request, name) for name in _SHARED}
        self._problem, self._shape, self._tensors = request.problem, request.shape, request.tensors
        self._results, self._rows = request.layouts[request.given :], request.layouts[0].shape[0]
        self._other_extents = {extent for x in request.layouts for extent in x.shape} - {self._rows}

    def resized(self, signature: Signature, layouts: list[Layout]) -> Request | None:
        old, new = self._rows, layouts[0].shape[0]
        if new in self._other_extents:
            return None

        def shape(sizes: tuple[int, ...]) -> tuple[int, ...]:
            return tuple([new if extent == old else extent for extent in sizes]) if old in sizes else sizes

        def tensor(x: Tensor) -> Tensor:
            return x.viewed(shape(x.shape), x.strides) if old in x.shape else x

        request = object.__new__(self._type)
        vars(request).update(self._shared)
        operands = list(map(tensor, self._tensors[: len(signature.operator.operands)]))
        request.operation, request.shape = signature.operator.describe(*operands)
        if request.shape != shape(self._shape) or any(map(overlaps_itself, layouts[request.first_output :])):
            return None
        request.signature, request.template = signature, self
        request.layouts = layouts + [x._replace(shape=shape(x.shape)) for x in self._results]

        operation, (graph, inputs, outputs) = request.operation, self._problem.epilogue
        if isinstance(grouped := self._problem.operation, Matmul) and grouped.groups:  # It has more axes.
            groups = grouped.groups._replace(offsets=tensor(grouped.groups.offsets))
            operation = Matmul(tensor(grouped.a), tensor(grouped.b), groups)
        epilogue = Epilogue(graph, tuple(map(tensor, inputs)), tuple(map(tensor, outputs)))
        request.problem = Problem(operation, epilogue, *self._problem[2:])
        return request
