"""The launcher, and every name and signature of the CUTLASS Python interface."""

import importlib
import importlib.util
import inspect
import logging
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
from helpers import BF16, E4M3, E5M2, assert_product, gpu_torch, random_array, to_numpy

import falchion as fl
from falchion import compat, devices
from falchion.compat import modules
from falchion.compat.__main__ import main

ROOT = Path(__file__).parent.parent
ACTIVATIONS = "gelu hardswish identity leaky_relu relu sigmoid silu tanh"
PLANS = "Gemm GroupedGemm Conv2d Conv2dFprop Conv2dDgrad Conv2dWgrad OperationBase"
WARP_SPECIALIZED = ["", "Pingpong", "Cooperative"]
ENUMS = {
    "DataType": "void f16 bf16 f32 tf32 f64 s8 u8 s32 e4m3 e5m2 s4 u4",
    "LayoutType": "RowMajor ColumnMajor TensorNHWC ColumnMajorInterleaved32 RowMajorInterleaved32",
    "OpcodeClass": "Simt TensorOp",
    "MathOperation": "multiply_add multiply_add_saturate "
    "multiply_add_mixed_input_upcast multiply_add_fast_f32",
    "KernelScheduleType": "ScheduleAuto Multistage Tma "
    + " ".join(
        f"TmaWarpSpecialized{x} TmaWarpSpecialized{x}FP8FastAccum CpAsyncWarpSpecialized{x}"
        for x in WARP_SPECIALIZED
    ),
    "EpilogueScheduleType": "ScheduleAuto NoSmemWarpSpecialized "
    "TmaWarpSpecialized TmaWarpSpecializedCooperative",
    "TileSchedulerType": "Default Persistent StreamK",
}
LIBRARY_ENUMS = {
    "ConvKind": "Fprop Dgrad Wgrad",
    "ConvMode": "CrossCorrelation Convolution",
    "SplitKMode": "Serial Parallel",
    "IteratorAlgorithm": "Analytic Optimized FixedChannels FewChannels",
    "StrideSupport": "Strided Unity",
}
# These need no launcher.
NAMES = {
    "": f"{PLANS} {' '.join(ENUMS)} Tensor pytorch TileDescription logger set_log_level device_cc device_id "
    "initialize_cuda_context get_memory_pool create_memory_pool get_option_registry cuda_install_path "
    "source_path CUTLASS_PATH CACHE_FILE use_rmm memory_pool",
    ".op": PLANS,
    ".epilogue": f"{ACTIVATIONS} get_activations trace exp max sum "
    "maximum minimum multiply_add permute reshape",
    ".swizzle": "IdentitySwizzle1 IdentitySwizzle2 IdentitySwizzle4 IdentitySwizzle8 HorizontalSwizzle "
    "ThreadblockSwizzleStreamK StridedDgradIdentitySwizzle1 StridedDgradIdentitySwizzle4 "
    "StridedDgradHorizontalSwizzle get_swizzling_functors",
    ".emit": "pytorch",
}
# Other paths to names of the top level.
DEEP_PATHS = {
    ".op.op": "OperationBase",
    ".op.gemm": "Gemm",
    ".op.gemm_grouped": "GroupedGemm",
    ".op.conv": "Conv2d Conv2dFprop Conv2dDgrad Conv2dWgrad",
    ".emit.pytorch": "pytorch",
    ".backend": "device_cc create_memory_pool TileDescription",
    ".backend.library": "TileDescription",
    ".backend.memory_manager": "create_memory_pool",
    ".backend.utils.device": "device_cc",
    ".backend.evt.ir.tensor": "Tensor",
}
RNG = np.random.default_rng(0)
A, B, C = (random_array(RNG, shape, np.float16) for shape in [(24, 64), (64, 40), (24, 40)])

pytestmark = pytest.mark.usefixtures("on_the_cpu")


@pytest.fixture
def cutlass(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    compat.install()
    yield importlib.import_module("cutlass")
    for name in modules._modules():
        sys.modules.pop(name, None)


def launch(*arguments, cwd=None):
    command = [sys.executable, "-m", "falchion.compat", *map(str, arguments)]
    paths = os.pathsep.join([str(Path(fl.__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": paths.rstrip(os.pathsep)}
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment, timeout=120)


@pytest.mark.parametrize("root", ["cutlass", "cutlass_cppgen"])
def test_names(cutlass, root):
    for path, names in NAMES.items():
        ours, theirs = importlib.import_module("falchion" + path), importlib.import_module(root + path)
        assert all(getattr(theirs, name) is getattr(ours, name) for name in names.split())
        assert not path or getattr(cutlass, path[1:]) is theirs
    for path, names in DEEP_PATHS.items():
        assert all(getattr(importlib.import_module(root + path), x) is getattr(fl, x) for x in names.split())
    for path in (".backend.epilogue", ".epilogue.epilogue", ".epilogue.evt_ops"):
        module = importlib.import_module(root + path)
        assert all(getattr(module, name) is getattr(fl.epilogue, name) for name in ACTIVATIONS.split())
    assert cutlass.backend.utils.device.device_cc is fl.device_cc and cutlass.emit.pytorch is fl.pytorch
    assert cutlass.__version__ == "4.2.0" and importlib.util.find_spec(root)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(root + ".cute")


def test_enums(cutlass):
    library = importlib.import_module("cutlass_library")
    for name, members in (ENUMS | LIBRARY_ENUMS).items():
        assert set(getattr(library, name).__members__) == set(members.split())
        assert getattr(library, name) is getattr(library.library, name)
    assert all(getattr(library, name) is getattr(fl, name) for name in ENUMS)
    plan = fl.Conv2d(library.ConvKind.Wgrad, element=library.DataType.f16)
    plan.construct(None, 8, 8, 8, library.IteratorAlgorithm.Analytic, library.StrideSupport.Unity)
    assert (plan.conv_kind, plan.iterator_algorithm) == (
        library.ConvKind.Wgrad,
        library.IteratorAlgorithm.Analytic,
    )


def test_signatures(cutlass):
    """Those of `Gemm` and `Tensor` are held in test_plans.py."""
    grouped, conv = fl.GroupedGemm(element=np.float16), fl.Conv2d(element=np.float16)
    tiles = "tile_description alignment_A alignment_B alignment_C"
    conv_tiles = tiles + " iterator_algorithm stride_support swizzling_functor epilogue_functor"
    ending = "sync=True print_module=False stream"
    signatures = {
        grouped.run: f"A B C D alpha beta {ending}",
        grouped.construct: tiles,
        grouped.compile: tiles + " print_module=False",
        fl.Conv2d: "kind=fprop A B C D alpha=1.0 beta=0.0 element element_A element_B element_C element_D "
        "element_accumulator cc kernel_cc",
        conv.run: "A B C D stride=(1, 1) padding=(0, 0) dilation=(1, 1) alpha beta "
        f"split_k=('serial', 1) {ending}",
        conv.construct: conv_tiles,
        conv.compile: conv_tiles + " print_module=False",
        fl.Conv2d.output_size: "input_size weight_size padding stride dilation",
        fl.epilogue.trace: "fn example_tensors",
        fl.emit.pytorch: "op name cc jit=False sourcedir=",
        fl.set_log_level: "level",
        fl.device_cc: "device=-1",
        cutlass.shape.GemmCoord: "m n k",
        cutlass.shape.MatrixCoord: "row col",
        cutlass.shape.Conv2DProblemSize: "n h w c k r s c_ pad_h pad_w stride_h stride_w "
        "dilation_h dilation_w mode=ConvMode.CrossCorrelation split_k_slices=1 groups=1",
        cutlass.utils.profiler.CUDAEventProfiler: "op warmup_iterations=500 iterations=500 args",
    }
    for function, expected in signatures.items():
        positional = [p for p in inspect.signature(function).parameters.values() if p.kind < p.KEYWORD_ONLY]
        words = [p.name if p.default in (None, p.empty) else f"{p.name}={p.default}" for p in positional]
        assert " ".join(words) == expected
    assert inspect.signature(fl.GroupedGemm) == inspect.signature(fl.Gemm)


@pytest.mark.parametrize("make", [fl.Gemm, fl.GroupedGemm, fl.Conv2dFprop, fl.Conv2dDgrad, fl.Conv2dWgrad])
def test_every_plan_has_every_property(make, capsys):
    plan = make(element=np.float16)
    assert [function.__name__ for function in plan.activations()] == ACTIVATIONS.split()
    assert (plan.cc, plan.current_cc, plan.opclass) == (90, 90, fl.OpcodeClass.TensorOp)
    plan.activation, plan.opclass, plan.math_operation = ("leaky_relu", 0.2), "simt", "multiply_add"
    plan.swizzling_functor = fl.swizzle.IdentitySwizzle2
    tile = plan.tile_descriptions()[0]
    assert tile.math_instruction.opcode_class is fl.OpcodeClass.Simt and "threadblock_shape" in str(tile)
    operation = plan.compile(tile, print_module=True)
    assert (plan.operation, plan.tile_description, plan.epilogue_visitor) == (operation, tile, None)
    assert operation.tile_description.threadblock_shape == tile.threadblock_shape
    assert (operation.arch, plan.current_cc, operation.config.band) == (80, 80, 2)
    assert (
        "simt" in operation.procedural_name() and capsys.readouterr().out == operation.rt_module.emit() + "\n"
    )


def test_shapes(cutlass):
    size = cutlass.shape.GemmCoord(2, 3, 5)
    assert [(x.row, x.column) for x in (size.mk, size.kn, size.mn)] == [(2, 5), (5, 3), (2, 3)]
    size = cutlass.shape.Conv2DProblemSize(2, 19, 23, 8, 5, 3, 4, 8, 1, 0, 2, 3, 3, 2, groups=1)
    x, w = np.ones((size.N, size.H, size.W, size.C)), np.ones((size.K, size.R, size.S, size.C))
    geometry = {"padding": (size.pad_h, size.pad_w), "stride": (size.stride_h, size.stride_w)}
    y = fl.conv2d(x, w, dilation=(size.dilation_h, size.dilation_w), **geometry)
    assert y.shape == (2, size.P, size.Q, 5) == (2, 8, 6, 5) and size.split_k_slices == size.groups == 1


def test_datatypes(cutlass):
    torch, datatypes = pytest.importorskip("torch"), cutlass.utils.datatypes
    known = {"f16": np.float16, "bf16": BF16, "f32": np.float32, "f64": np.float64, "s8": np.int8}
    known |= {"u8": np.uint8, "s32": np.int32, "e4m3": E4M3, "e5m2": E5M2}
    for name, numpy_type in known.items():
        public, torch_type = fl.DataType[name], getattr(torch, np.dtype(numpy_type).name)
        assert (datatypes.numpy_type(public), datatypes.torch_type(public)) == (numpy_type, torch_type)
        assert {datatypes.library_type(x) for x in (public, numpy_type, torch_type)} == {public}
    assert datatypes.numpy_type(fl.DataType.void) is datatypes.torch_type(fl.DataType.void) is None
    with pytest.raises(fl.ArgumentTypeError, match="int64 has no DataType"):
        datatypes.library_type(np.int64)
    tests = datatypes.is_numpy_tensor, datatypes.is_torch_tensor, datatypes.is_cupy_tensor
    assert [[test(x) for test in tests] for x in (A, torch.ones(1))] == [[1, 0, 0], [0, 1, 0]]
    assert datatypes.is_numpy_available() and datatypes.is_torch_available()


def test_cupy_is_told_by_its_module(cutlass, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert not cutlass.utils.datatypes.is_cupy_available()
    cupy = sys.modules["cupy"] = ModuleType("cupy")
    cupy.ndarray = type("ndarray", (), {})
    assert cutlass.utils.datatypes.is_cupy_available() and cutlass.utils.datatypes.is_cupy_tensor(
        cupy.ndarray()
    )


def test_the_profiler_times_its_iterations_alone(cutlass, monkeypatch, capsys):
    plan, d, seen, clock = fl.Gemm(element=np.float16), np.empty_like(C), [], iter([2.0, 2.75])
    profiler = cutlass.utils.profiler.CUDAEventProfiler(plan, 2, 3, A, B, C, d, 2.0, 0.0, True, True)
    assert_product(d, 2 * A, B)
    assert capsys.readouterr().out
    d[...], run = 0, profiler._run
    profiler._run = lambda **keywords: (seen.append(keywords["sync"]), run(**keywords))[1]
    monkeypatch.setattr(time, "perf_counter", lambda: (seen.append("clock"), next(clock))[1])
    assert profiler() == 250 and seen == [False] * 2 + ["clock"] + [False] * 3 + ["clock"]
    assert_product(d, 2 * A, B)
    assert not capsys.readouterr().out
    with pytest.raises(fl.ArgumentError, match="iterations is 0"):
        cutlass.utils.profiler.CUDAEventProfiler(plan, 0, 0, A, B)


@pytest.mark.gpu
def test_the_profiler_and_the_pool_on_a_gpu(cutlass, monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", "cuda")
    torch = gpu_torch()
    a, b, d = (torch.from_numpy(x).cuda() for x in (A, B, 0 * C))
    profiler = cutlass.utils.profiler.CUDAEventProfiler(fl.Gemm(element=np.float16), 5, 20, a, b, D=d)
    d.zero_()
    assert profiler() > 0 and torch.cuda.current_stream().query()
    assert_product(to_numpy(d), A, B)
    fl.initialize_cuda_context()
    assert fl.device_cc() == fl.device_cc(0) == int("".join(map(str, torch.cuda.get_device_capability(0))))
    assert fl.create_memory_pool(2**26, 2**29).pool_size() >= 2**26


def test_the_surroundings(monkeypatch, tmp_path):
    fl.initialize_cuda_context()
    assert (fl.device_id(), fl.device_cc(), fl.device_cc(0), fl.use_rmm) == (0, 90, 90, False)
    assert (
        fl.get_memory_pool() is fl.create_memory_pool() is fl.memory_pool and not fl.memory_pool.pool_size()
    )
    assert fl.CUTLASS_PATH == fl.source_path and Path(fl.source_path, "types.cuh").is_file()
    assert not Path(fl.CACHE_FILE).exists()
    monkeypatch.setenv("FALCHION_DEVICE", "emulator:sm86")
    assert fl.device_cc() == fl.Gemm(element=np.float16).cc == 86
    for bad in (
        lambda: fl.device_cc(-2),
        lambda: fl.create_memory_pool(2, 1),
        lambda: fl.set_log_level("loud"),
    ):
        with pytest.raises(fl.ArgumentError):
            bad()
    monkeypatch.setenv("CUTLASS_CUDA_DEVICE_ID", "first")
    with pytest.raises(fl.ArgumentError, match="CUTLASS_CUDA_DEVICE_ID is 'first'"):
        devices.default_gpu.__wrapped__()

    monkeypatch.setenv("CUDA_INSTALL_PATH", "/chosen")
    assert fl.cuda_install_path() == "/chosen"
    monkeypatch.delenv("CUDA_INSTALL_PATH")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert any(Path(fl.cuda_install_path()).rglob("libnvrtc*"))
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").touch(0o755)
    assert fl.cuda_install_path() == str(tmp_path.resolve())


def test_the_option_registry():
    f16, f32, s8, row = fl.DataType.f16, fl.DataType.f32, fl.DataType.s8, fl.LayoutType.RowMajor
    simt, tensor_op, registry = fl.OpcodeClass.Simt, fl.OpcodeClass.TensorOp, fl.get_option_registry()
    hopper, volta = registry.options_for_cc(90), registry.options_for_cc(70)
    assert hopper.supporting_opclasses(f16, f16, f32, row, row) == {simt, tensor_op}
    assert volta.supporting_opclasses(f16, f16, f32, row, row) == {simt, tensor_op}
    assert volta.supporting_opclasses(f32, f32, f32, row, row) == {simt}
    assert hopper.supporting_opclasses(f32, s8, f32, row, row) == set()
    assert hopper.supporting_opclasses(f32, f32, f32, row, row, "multiply_add_fast_f32") == {tensor_op}


def test_the_launcher_is_as_python_and_reaches_spawned_workers(tmp_path):
    (tmp_path / "program").mkdir()
    (tmp_path / "program" / "sibling.py").write_text("NAME = 'sibling'")
    script = """
        import logging, multiprocessing, sys
        from cutlass.op.gemm import Gemm
        import cutlass, sibling

        def work():
            print(Gemm.__module__, flush=True)

        if __name__ == "__main__":
            print(sys.argv[1:], sibling.NAME, "torch" in sys.modules, flush=True)
            worker = multiprocessing.get_context("spawn").Process(target=work)
            worker.start()
            worker.join()
            cutlass.logger.info("unseen")
            cutlass.set_log_level(logging.INFO)
            cutlass.logger.info("seen")
            logging.getLogger("other").info("unseen")
            sys.exit(7)
    """
    (tmp_path / "program" / "main.py").write_text(textwrap.dedent(script))
    done = launch("program/main.py", "--help", "-m", "x y", cwd=tmp_path)
    assert (done.stderr, done.returncode) == ("seen\n", 7)
    assert done.stdout == "['--help', '-m', 'x y'] sibling False\nfalchion.plans.gemm\n"
    assert fl.logger is logging.getLogger("falchion")


def test_the_launcher_runs_modules_and_says_what_is_wrong(tmp_path, capsys):
    (tmp_path / "program.py").write_text(
        "import sys, cutlass_library as x; print(x.ConvKind.Dgrad, sys.argv[1:])"
    )
    assert launch("-m", "program", "1", cwd=tmp_path).stdout == "ConvKind.Dgrad ['1']\n"
    for arguments, message in [([], "usage:"), (["absent.py"], "cannot find 'absent.py'")]:
        assert main(arguments) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_example(where, monkeypatch, tmp_path):
    monkeypatch.setenv("FALCHION_DEVICE", where)
    done = launch(ROOT / "examples" / "compat" / "gemm.py", cwd=tmp_path)
    assert done.stdout.startswith("Right,") and not list(tmp_path.iterdir()), done.stderr


def test_only_install_provides_the_names_and_it_displaces_nothing(monkeypatch):
    spec = importlib.util.find_spec("cutlass_library")
    assert spec is None or "falchion" not in (spec.origin or "falchion")
    monkeypatch.setitem(sys.modules, "cutlass_library", ModuleType("cutlass_library"))
    with pytest.raises(fl.ArgumentError, match="cutlass_library has been imported already"):
        compat.install()
    assert "cutlass.shape" not in sys.modules


def test_install_can_be_repeated(cutlass):
    paths = sys.path.copy()
    compat.install()
    assert sys.modules["cutlass"] is cutlass and sys.path == paths
