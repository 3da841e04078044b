"""GEMMs and convolutions on NVIDIA GPUs, with your arithmetic fused in. Import starts nothing."""

import importlib as _importlib
import inspect as _inspect
import typing as _typing

from falchion import emit as emit
from falchion import epilogue as epilogue
from falchion import op as op
from falchion import swizzle as swizzle
from falchion.arrays.encoded import blocked as blocked
from falchion.arrays.encoded import packed as packed
from falchion.core.config import Config as Config
from falchion.core.errors import ArgumentError as ArgumentError
from falchion.core.errors import ArgumentTypeError as ArgumentTypeError
from falchion.core.errors import CompileError as CompileError
from falchion.core.errors import ConfigError as ConfigError
from falchion.core.errors import DeviceError as DeviceError
from falchion.core.errors import Error as Error
from falchion.core.errors import KernelError as KernelError
from falchion.core.stats import stats as stats
from falchion.core.version import __version__ as __version__
from falchion.emit import pytorch as pytorch
from falchion.fusion.functions import *  # noqa: F403
from falchion.op import *  # noqa: F403
from falchion.ops import conv2d as conv2d
from falchion.ops import conv2d_dgrad as conv2d_dgrad
from falchion.ops import conv2d_wgrad as conv2d_wgrad
from falchion.ops import dispatch as _dispatch
from falchion.ops import explain as explain
from falchion.ops import grouped_matmul as grouped_matmul
from falchion.ops import matmul as matmul
from falchion.ops import reload as reload
from falchion.ops import set_allocator as set_allocator
from falchion.ops import tune as tune
from falchion.ops import tuning as tuning
from falchion.ops.gathered import gathered as gathered
from falchion.ops.scaled import quantize as quantize
from falchion.ops.scaled import scaled as scaled
from falchion.plans.bindings import State as State
from falchion.plans.enums import DataType as DataType
from falchion.plans.enums import EpilogueScheduleType as EpilogueScheduleType
from falchion.plans.enums import KernelScheduleType as KernelScheduleType
from falchion.plans.enums import LayoutType as LayoutType
from falchion.plans.enums import MathOperation as MathOperation
from falchion.plans.enums import OpcodeClass as OpcodeClass
from falchion.plans.enums import TileSchedulerType as TileSchedulerType
from falchion.plans.environment import CACHE_FILE as CACHE_FILE
from falchion.plans.environment import CUTLASS_PATH as CUTLASS_PATH
from falchion.plans.environment import create_memory_pool as create_memory_pool
from falchion.plans.environment import cuda_install_path as cuda_install_path
from falchion.plans.environment import device_cc as device_cc
from falchion.plans.environment import device_id as device_id
from falchion.plans.environment import get_memory_pool as get_memory_pool
from falchion.plans.environment import initialize_cuda_context as initialize_cuda_context
from falchion.plans.environment import logger as logger
from falchion.plans.environment import memory_pool as memory_pool
from falchion.plans.environment import nvcc_version as nvcc_version
from falchion.plans.environment import set_log_level as set_log_level
from falchion.plans.environment import source_path as source_path
from falchion.plans.environment import use_rmm as use_rmm
from falchion.plans.registry import OptionRegistry as OptionRegistry
from falchion.plans.registry import get_option_registry as get_option_registry
from falchion.plans.tensors import Tensor as Tensor
from falchion.plans.tiles import TileDescription as TileDescription


def _add_to_graph(*call: _typing.Any) -> _typing.Any:
    from falchion.torch.recording import plain_call

    return plain_call(*call)


_dispatch.add_to_graph = _add_to_graph

if _typing.TYPE_CHECKING:
    from falchion import jax as jax
    from falchion import torch as torch
else:
    # What is imported above, without the internal packages that importing it has added here.
    __all__ = [name for name, x in globals().items() if name[0] != "_" and not _inspect.ismodule(x)]
    __all__ += ["__version__", "emit", "epilogue", "op", "swizzle"]

    def __getattr__(name):
        """`fl.torch` and `fl.jax` import their frameworks, so they wait until they are used."""
        if name in ("torch", "jax"):
            return _importlib.import_module(f"falchion.{name}")
        raise AttributeError(f"module 'falchion' has no attribute {name!r}")
