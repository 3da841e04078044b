"""Spells out the one wgmma instruction that a kernel uses, for FL_WGMMA_VARIANT in hw/wgmma.cuh."""

from falchion.codegen.blueprint import Blueprint
from falchion.core.dtypes import F32, I8, I32, U8

_PTX_NAMES = {F32: "tf32", I8: "s8", U8: "u8"}


def wgmma_variant(blueprint: Blueprint) -> str:
    a, b, n = blueprint.a, blueprint.b, blueprint.tile[1]
    sums, count = blueprint.problem.accumulator, n // 2
    types = ".".join(_PTX_NAMES.get(operand.dtype, operand.dtype.name) for operand in (a, b))
    shape = f"m64n{n}k{32 // a.dtype.size}"
    opcode = f"wgmma.mma_async.sync.aligned.{shape}.{'s32' if sums is I32 else 'f32'}.{types}"
    operands = ["{" + ", ".join(f"%{i}" for i in range(count)) + "}", f"%{count}", f"%{count + 1}", "keep"]
    if sums is F32:
        operands += ["1", "1"]  # The signs of A and B.
    if a.dtype.size == 2:
        operands += [str(int(a.mn_major)), str(int(b.mn_major))]
    registers = ", ".join(f'"+{"r" if sums is I32 else "f"}"(d[{i}])' for i in range(count))
    if blueprint.transform:
        a_registers = "{" + ", ".join(f"%{count + i}" for i in range(4)) + "}"
        operands = [operands[0], a_registers, f"%{count + 4}", "keep", "1", "1", str(int(b.mn_major))]
        return (
            f"FL_WGMMA_REGISTER_VARIANT({n}, {a.dtype}, {str(b.mn_major).lower()},\n"
            f'  "setp.ne.b32 keep, %{count + 5}, 0; {opcode} {", ".join(operands)};",\n'
            f"  {registers})"
        )
    majors = f"{a.mn_major}, {b.mn_major}".lower()
    return (
        f"FL_WGMMA_VARIANT({n}, {sums}, {a.dtype}, {b.dtype}, {majors},\n"
        f'  "setp.ne.b32 keep, %{count + 2}, 0; {opcode} {", ".join(operands)};",\n'
        f"  {registers})"
    )
