"""Matrix products and convolutions on NVIDIA GPUs, with your arithmetic fused in. Import starts nothing."""

import importlib as _importlib
import typing as _typing

from falchion import emit, epilogue, op, swizzle
from falchion.arrays.encoded import blocked, packed
from falchion.core.config import Config
from falchion.core.errors import (
    ArgumentError,
    ArgumentTypeError,
    CompileError,
    ConfigError,
    DeviceError,
    Error,
    KernelError,
)
from falchion.core.stats import stats
from falchion.core.version import __version__
from falchion.emit import pytorch
from falchion.fusion.functions import (
    abs,
    bitcast,
    ceil,
    clip,
    cuda,
    erf,
    exp,
    floor,
    gelu,
    hardswish,
    identity,
    index,
    leaky_relu,
    log,
    max,
    maximum,
    min,
    minimum,
    permute,
    relu,
    reshape,
    round,
    rsqrt,
    sigmoid,
    silu,
    sqrt,
    sum,
    tanh,
    trunc,
    where,
)
from falchion.ops import (
    conv2d,
    conv2d_dgrad,
    conv2d_wgrad,
    explain,
    grouped_matmul,
    matmul,
    reload,
    set_allocator,
    tune,
    tuning,
)
from falchion.ops import dispatch as _dispatch
from falchion.plans.base import OperationBase
from falchion.plans.bindings import State
from falchion.plans.conv import Conv2d, Conv2dDgrad, Conv2dFprop, Conv2dWgrad
from falchion.plans.enums import (
    DataType,
    EpilogueScheduleType,
    KernelScheduleType,
    LayoutType,
    MathOperation,
    OpcodeClass,
    TileSchedulerType,
)
from falchion.plans.environment import (
    CACHE_FILE,
    CUTLASS_PATH,
    create_memory_pool,
    cuda_install_path,
    device_cc,
    device_id,
    get_memory_pool,
    initialize_cuda_context,
    logger,
    memory_pool,
    set_log_level,
    source_path,
    use_rmm,
)
from falchion.plans.gemm import Gemm
from falchion.plans.grouped import GroupedGemm
from falchion.plans.registry import get_option_registry
from falchion.plans.tensors import Tensor
from falchion.plans.tiles import TileDescription

__all__ = [
    "CACHE_FILE",
    "CUTLASS_PATH",
    "ArgumentError",
    "ArgumentTypeError",
    "CompileError",
    "Config",
    "ConfigError",
    "Conv2d",
    "Conv2dDgrad",
    "Conv2dFprop",
    "Conv2dWgrad",
    "DataType",
    "DeviceError",
    "EpilogueScheduleType",
    "Error",
    "Gemm",
    "GroupedGemm",
    "KernelError",
    "KernelScheduleType",
    "LayoutType",
    "MathOperation",
    "OpcodeClass",
    "OperationBase",
    "State",
    "Tensor",
    "TileDescription",
    "TileSchedulerType",
    "__version__",
    "abs",
    "bitcast",
    "blocked",
    "ceil",
    "clip",
    "conv2d",
    "conv2d_dgrad",
    "conv2d_wgrad",
    "create_memory_pool",
    "cuda",
    "cuda_install_path",
    "device_cc",
    "device_id",
    "emit",
    "epilogue",
    "erf",
    "exp",
    "explain",
    "floor",
    "gelu",
    "get_memory_pool",
    "get_option_registry",
    "grouped_matmul",
    "hardswish",
    "identity",
    "index",
    "initialize_cuda_context",
    "leaky_relu",
    "log",
    "logger",
    "matmul",
    "max",
    "maximum",
    "memory_pool",
    "min",
    "minimum",
    "op",
    "packed",
    "permute",
    "pytorch",
    "reload",
    "relu",
    "reshape",
    "round",
    "rsqrt",
    "set_allocator",
    "set_log_level",
    "sigmoid",
    "silu",
    "source_path",
    "sqrt",
    "stats",
    "sum",
    "swizzle",
    "tanh",
    "trunc",
    "tune",
    "tuning",
    "use_rmm",
    "where",
]


def _add_to_graph(*call: _typing.Any) -> _typing.Any:
    from falchion.torch.recording import plain_call

    return plain_call(*call)


_dispatch.add_to_graph = _add_to_graph

if _typing.TYPE_CHECKING:
    from falchion import torch as torch
else:

    def __getattr__(name):
        """`fl.torch` imports PyTorch, so it waits until it is used."""
        if name == "torch":
            return _importlib.import_module("falchion.torch")
        raise AttributeError(f"module 'falchion' has no attribute {name!r}")
