"""The tables of `cutlass_library`, with which programs name their kernels and tests."""

import re
from collections.abc import Mapping

from falchion.plans.enums import DataType, EpilogueScheduleType, KernelScheduleType, LayoutType, OpcodeClass

__all__ = [
    "DataTypeNames",
    "DataTypeSize",
    "EpilogueScheduleSuffixes",
    "KernelScheduleSuffixes",
    "OpcodeClassNames",
    "ShortDataTypeNames",
    "ShortLayoutTypeNames",
    "SubstituteTemplate",
]

DataTypeNames = {x: x.name for x in DataType}
# In bits.
DataTypeSize = {
    x: int({"void": 0, "e4m3": 8, "e5m2": 8}.get(x.name, x.name.lstrip("bfstu"))) for x in DataType
}
ShortDataTypeNames = {
    DataType[name]: short
    for name, short in {
        "s32": "i",
        "e4m3": "e4m3",
        "e5m2": "e5m2",
        "f16": "h",
        "f32": "s",
        "f64": "d",
    }.items()
}
ShortLayoutTypeNames = {
    LayoutType.RowMajor: "t",
    LayoutType.ColumnMajor: "n",
    LayoutType.TensorNHWC: "nhwc",
    LayoutType.RowMajorInterleaved32: "t32",
    LayoutType.ColumnMajorInterleaved32: "n32",
}
OpcodeClassNames = {OpcodeClass.Simt: "simt", OpcodeClass.TensorOp: "tensorop"}


def _suffix(name: str) -> str:
    words = re.findall("CpAsync|WarpSpecialized|Pingpong|Cooperative|FP8|FastAccum", name)
    plain = {"Multistage": "_cpasync", "Tma": "_unspecialized"}
    return plain.get(name) or "".join(f"_{word.lower()}" for word in words)


KernelScheduleSuffixes = {x: _suffix(x.name) for x in KernelScheduleType}
EpilogueScheduleSuffixes = {
    x: "_epi_tma" if "Tma" in x.name else "_epi_nosmem" * ("NoSmem" in x.name) for x in EpilogueScheduleType
}


def SubstituteTemplate(template: str, values: Mapping[str, str]) -> str:
    """Fills each `${name}` that `values` has, those within its values too."""
    for _ in range(len(values)):
        template = re.sub(r"\$\{(\w+)\}", lambda found: str(values.get(found[1], found[0])), template)
    return template
