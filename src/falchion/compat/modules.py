"""The modules of the CUTLASS Python interface, made of Falchion's objects."""

import functools
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

import falchion as fl
from falchion.compat import datatypes, library, profiler, shape
from falchion.core.errors import ArgumentError
from falchion.plans import enums, registry

# The newest release whose programs run. Programs compare it, so it is not Falchion's own.
INTERFACE_VERSION = "4.2.0"


def _names(module: ModuleType, names: str | None = None) -> dict[str, Any]:
    return {name: getattr(module, name) for name in (names.split() if names else module.__all__)}


def _defined_in(module: ModuleType) -> dict[str, Any]:
    public = {name: x for name, x in vars(module).items() if not name.startswith("_")}
    return {name: x for name, x in public.items() if getattr(x, "__module__", None) == module.__name__}


def _interface() -> dict[str, dict[str, Any]]:
    """Each module's names, by its path beneath `cutlass`. A package comes before its modules."""
    activations = {function.__name__: function for function in fl.epilogue.get_activations()}
    device, tensor = _names(fl, "device_cc"), _names(fl, "Tensor")
    memory, tile = _names(fl, "create_memory_pool"), _names(fl, "TileDescription")
    return {
        "": _names(fl) | {"__version__": INTERFACE_VERSION},
        ".op": _names(fl.op),
        ".op.op": _names(fl, "OperationBase"),
        ".op.gemm": _names(fl, "Gemm"),
        ".op.gemm_grouped": _names(fl, "GroupedGemm"),
        ".op.conv": _names(fl, "Conv2d Conv2dFprop Conv2dDgrad Conv2dWgrad"),
        ".epilogue": _names(fl.epilogue),
        ".epilogue.epilogue": _names(fl.epilogue),
        ".epilogue.evt_ops": _names(fl.epilogue),
        ".swizzle": _names(fl.swizzle),
        ".emit": _names(fl.emit, "pytorch"),
        ".emit.pytorch": _names(fl.emit, "pytorch"),
        ".shape": _defined_in(shape),
        ".library_defaults": _names(registry, "ArchOptions OptionRegistry"),
        ".utils": {},
        ".utils.datatypes": _defined_in(datatypes),
        ".utils.profiler": _defined_in(profiler),
        ".backend": activations | device | memory | tile | _names(fl, "DataType") | {"np": np},
        ".backend.epilogue": activations,
        ".backend.library": tile,
        ".backend.memory_manager": memory,
        ".backend.utils": device,
        ".backend.utils.device": device,
        ".backend.evt": {},
        ".backend.evt.ir": {},
        ".backend.evt.ir.tensor": tensor,
    }


def _library() -> dict[str, dict[str, Any]]:
    names = _names(fl, "TileDescription source_path") | _names(
        enums,
        "DataType LayoutType OpcodeClass MathOperation KernelScheduleType EpilogueScheduleType "
        "TileSchedulerType ConvKind ConvMode SplitKMode IteratorAlgorithm StrideSupport",
    )
    names |= _names(library)
    return {"": names | {"__version__": INTERFACE_VERSION}, ".library": names}


def _tree(root: str, contents: dict[str, dict[str, Any]]) -> dict[str, ModuleType]:
    tree: dict[str, ModuleType] = {}
    for path, names in contents.items():
        module = tree[root + path] = ModuleType(root + path)
        # With an empty search path, an unknown submodule is a ModuleNotFoundError.
        vars(module).update(names, __spec__=ModuleSpec(root + path, None, is_package=True), __path__=[])
        parent, _, name = (root + path).rpartition(".")
        if path and not callable(getattr(tree[parent], name, None)):  # `emit.pytorch` stays the function.
            setattr(tree[parent], name, module)
    return tree


@functools.cache
def _modules() -> dict[str, ModuleType]:
    interface = _tree("cutlass", _interface())
    renamed = {path.replace("cutlass", "cutlass_cppgen", 1): module for path, module in interface.items()}
    return interface | renamed | _tree("cutlass_library", _library())


def register(replacing: str | None = None) -> None:
    """`replacing` names the module that is being imported, if it has asked for this."""
    for name, module in _modules().items():
        if name != replacing and (other := sys.modules.get(name)) not in (None, module):
            raise ArgumentError(
                f"{name} has been imported already, from {getattr(other, '__file__', None)}; "
                "expected falchion.compat.install() to be called before it is"
            )
    sys.modules.update(_modules())
