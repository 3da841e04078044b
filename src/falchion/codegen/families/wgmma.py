"""Spells out the one wgmma instruction that a kernel uses, for FL_WGMMA_VARIANT in hw/wgmma.cuh."""

from falchion.codegen.cpp import literal
from falchion.codegen.kernel import Kernel
from falchion.core.dtypes import F32, I8, I32, U8

_PTX_NAMES = {F32: "tf32", I8: "s8", U8: "u8"}


def wgmma_variant(kernel: Kernel, a_in_registers: bool) -> str:
    a, b, n = kernel.a, kernel.b, kernel.tile[1]
    accumulator, count = kernel.accumulator, n // 2
    types = ".".join(_PTX_NAMES.get(operand.dtype, operand.dtype.name) for operand in (a, b))
    shape = f"m64n{n}k{32 // a.dtype.size}"
    opcode = f"wgmma.mma_async.sync.aligned.{shape}.{'s32' if accumulator is I32 else 'f32'}.{types}"
    registers = ", ".join(f'"+{"r" if accumulator is I32 else "f"}"(d[{i}])' for i in range(count))
    a_major, b_major = (literal(x.mn_major and not x.is_transposed) for x in (a, b))
    if a_in_registers:
        variant = f"FL_WGMMA_REGISTER_VARIANT({n}, {a.dtype}, {b_major}"
        setup, operands, from_shared = "", [_operands(count, 4), f"%{count + 4}", "1"], [b]
    else:
        variant = f"FL_WGMMA_VARIANT({n}, {accumulator}, {a.dtype}, {b.dtype}, {a_major}, {b_major}"
        setup = f"setp.ne.b32 keep, %{count + 2}, 0; "
        operands, from_shared = [f"%{count}", f"%{count + 1}", "keep"], [a, b]
    if accumulator is F32:
        operands += ["1", "1"]  # The signs of A and B.
    if a.dtype.size == 2:
        operands += [str(int(operand.mn_major)) for operand in from_shared]
    return f'{variant},\n  "{setup}{opcode} {_operands(0, count)}, {", ".join(operands)};",\n  {registers})'


def _operands(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"
