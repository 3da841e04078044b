"""What programs for the CUTLASS Python interface use, and Falchion has no direct counterpart of."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from helpers import E4M3, assert_product, random_array
from prologue_helpers import pack

import falchion as fl
from falchion import epilogue
from falchion.compat import modules

ROW, COLUMN = fl.LayoutType.RowMajor, fl.LayoutType.ColumnMajor
BY_COLUMNS, BY_ROWS = fl.LayoutType.ColumnMajorInterleaved32, fl.LayoutType.RowMajorInterleaved32
PINGPONG = fl.KernelScheduleType.TmaWarpSpecializedPingpong
pytestmark = pytest.mark.usefixtures("on_the_cpu")


@pytest.mark.parametrize(
    ("element", "opclass", "tile", "runs"),
    [
        (np.float16, "simt", [128, 128, 8], [128, 128, 16]),
        (np.int8, "simt", [32, 64, 8], [32, 64, 32]),
        (E4M3, "simt", [128, 64, 8], [128, 64, 16]),
        (np.float64, "tensor_op", [128, 128, 32], [128, 128, 16]),
        (np.float16, "tensor_op", [256, 256, 64], [128, 256, 64]),
    ],
)
def test_the_nearest_tile_runs(element, opclass, tile, runs, where, rng, caplog):
    result = {np.int8: np.int32, E4M3: np.float32}.get(element, element)
    plan = fl.Gemm(element=element, element_C=result, element_D=result, layout=ROW)
    plan.opclass = opclass
    plan.tile_description = {"threadblock_shape": tile, "stages": 2}
    a, b = random_array(rng, (70, 48), element), random_array(rng, (48, 40), element)
    assert_product(plan.run(a, b).D, a, b)
    assert plan.operation.tile_description.threadblock_shape == runs
    assert caplog.messages == [f"No kernel has the tile {tile} with these options, so {runs} runs."]


@pytest.mark.parametrize("cc", [70, 75, 80, 86, 90])
def test_cutlass_tiles_on_every_gpu(cc):
    for element in (np.float16, np.int8, np.float32, np.float64):
        plan = fl.Gemm(element=element, layout=ROW, cc=cc)
        for tile in ([256, 128, 8], [128, 192, 8], [160, 128, 8], [16, 32, 16], [32, 128, 8]):
            assert plan.construct({"threadblock_shape": tile, "stages": 2}).config.stages == 2


def test_any_listed_tile_can_be_turned_to_ping_pong():
    plan = fl.Gemm(element=np.float16, layout=ROW)
    for tile in plan.tile_descriptions()[:6]:
        tile.kernel_schedule, tile.stages = PINGPONG, 3
        assert plan.construct(tile).config.schedule == "pingpong"


def test_a_tensor_with_strides():
    described = fl.Tensor(element=np.float16, shape=(2, 5, 3), stride=(15, 1, 5))
    assert (described.layout, described.stride) == (COLUMN, (15, 1, 5))
    assert fl.Tensor(None, np.float16, (5, 3), (0, 1)).layout is ROW
    assert fl.Tensor(element=np.float16, shape=(5, 3), layout_tag=COLUMN).stride == (1, 5)
    with pytest.raises(fl.ArgumentError, match=r"stride is \(1,\)"):
        fl.Tensor(element=np.float16, shape=(5, 3), stride=(1,))


def accum_second(alpha, accum):
    D = F = alpha * accum
    return F, D


def test_a_visitor_with_accum_second_and_one_value_under_two_names(where, rng):
    a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in ((40, 16), (16, 24)))
    args = {
        "alpha": 2.0,
        "D": np.full((40, 24), np.nan, np.float16),
        "F": np.full((40, 24), np.nan, np.float32),
    }
    plan = fl.Gemm(element=np.float16)
    plan.epilogue_visitor = visitor = epilogue.trace(accum_second, {"accum": args["F"], **args})
    pickle.loads(pickle.dumps(plan)).run(a, b, visitor_args=args | {"unused": a})
    assert visitor.return_names == ("F", "D") and visitor(3, 5) == (15, 15)
    np.testing.assert_array_equal([args["D"], args["F"]], [2 * a @ b] * 2)
    exported = fl.emit.pytorch(plan.construct(), "two_names", plan.cc, jit=True)
    np.testing.assert_array_equal(exported.run(a, b, alpha=3.0), [3 * a @ b] * 2)


@pytest.mark.parametrize(("element", "low"), [(fl.DataType.s4, -8), (fl.DataType.u4, 0)])
def test_4_bit_operands(element, low, where, rng):
    a, b = rng.integers(low, low + 16, (37, 64), np.int8), rng.integers(low, low + 16, (64, 24), np.int8)
    plan, exact = fl.Gemm(element=element, layout_A=ROW, layout_B=COLUMN), a.astype(np.int32) @ b
    stored = pack(a, 1), np.asfortranarray(pack(b, 0))
    np.testing.assert_array_equal(plan.run(*stored).D, exact)
    assert fl.explain(plan.run, *stored).problem.operation.k == 64
    if where == "cpu":
        kind = ml_dtypes.int4 if low else ml_dtypes.uint4
        np.testing.assert_array_equal(plan.run(a.astype(kind), np.asfortranarray(b).astype(kind)).D, exact)
        exported = fl.emit.pytorch(plan.construct(), "nibbles", plan.cc, jit=True)
        np.testing.assert_array_equal(exported.run(*stored), exact)
        mixed = fl.Gemm(element_A=np.float16, element_B=element, element_D=np.float32, layout=ROW)
        np.testing.assert_array_equal(mixed.run(a.astype(np.float16), pack(b, 1)).D, exact)


def interleaved(x, order):
    """Element by element, from the offsets that define the layouts."""
    memory, (rows, columns) = np.empty(x.size, x.dtype), np.indices(x.shape)
    major, minor, extent = (columns, rows, x.shape[0]) if order is BY_COLUMNS else (rows, columns, x.shape[1])
    memory[major // 32 * 32 * extent + minor * 32 + major % 32] = x
    return memory.reshape(x.shape)


def test_interleaved_arrays(where, rng):
    a, b, c = (rng.integers(-2, 3, shape, np.int8) for shape in ((37, 96), (96, 64), (37, 64)))
    plan = fl.Gemm(element=np.int8, layout_A=BY_COLUMNS, layout_B=BY_ROWS, layout_C=BY_COLUMNS)
    given = interleaved(a, BY_COLUMNS), interleaved(b, BY_ROWS), interleaved(c, BY_COLUMNS)
    d, expected = np.full_like(c, 127), interleaved(a.astype(np.int32) @ b + 2 * c, BY_COLUMNS)
    assert plan.run(*given, d, beta=2).D is d
    np.testing.assert_array_equal(d, expected)
    np.testing.assert_array_equal(plan.run(*given, beta=2).D, expected)
    if where == "cpu":
        exported = fl.emit.pytorch(plan.construct(), "interleaved", plan.cc, jit=True)
        np.testing.assert_array_equal(exported.run(*given, beta=2), expected)
    with pytest.raises(
        fl.ArgumentError, match=r"A is declared ColumnMajorInterleaved32.* multiple of 32 columns"
    ):
        plan.run(a[:, :40], b[:40])


def test_where_such_arrays_are_refused():
    with pytest.raises(fl.ArgumentTypeError, match="only a Gemm's A and B"):
        fl.GroupedGemm(element=fl.DataType.s4)
    with pytest.raises(fl.ArgumentTypeError, match=r"element_D is DataType\.s4"):
        fl.Gemm(element=np.int8, element_D=fl.DataType.s4)
    with pytest.raises(fl.ArgumentError, match="in a Gemm only"):
        fl.GroupedGemm(element=np.int8, layout=BY_ROWS)


def test_names():
    plan, made = fl.Gemm(element=np.float16), modules._modules()
    plan.op_class = "simt"
    assert plan.op_class is plan.opclass is fl.OpcodeClass.Simt
    assert fl.swizzle.IdentitySwizzle8 in plan.swizzling_functors()
    assert (
        fl.TileDescription([128, 64, 32], 3, cluster_shape=[2, 1, 1]).procedural_name() == "2x1x1_128x64_32x3"
    )
    cutlass, library = made["cutlass"], made["cutlass_library"]
    assert cutlass.OptionRegistry(80).options_for_cc(80).target_cc == 80
    assert int(cutlass.nvcc_version().split(".")[0]) >= 12
    assert (cutlass.backend.np, cutlass.backend.DataType) == (np, fl.DataType)
    assert [library.DataTypeSize[fl.DataType[x]] for x in ("void", "u4", "e5m2", "bf16", "tf32")] == [
        0,
        4,
        8,
        16,
        32,
    ]
    values = {
        "name": "${short}gemm_${type}${layout}_${opclass}${kernel}${epilogue}",
        "short": library.ShortDataTypeNames[fl.DataType.f16],
        "type": library.DataTypeNames[fl.DataType.s8],
        "layout": library.ShortLayoutTypeNames[COLUMN],
        "opclass": library.OpcodeClassNames[fl.OpcodeClass.TensorOp],
        "kernel": library.KernelScheduleSuffixes[
            fl.KernelScheduleType.TmaWarpSpecializedPingpongFP8FastAccum
        ],
        "epilogue": library.EpilogueScheduleSuffixes[fl.EpilogueScheduleType.NoSmemWarpSpecialized],
    }
    expected = "hgemm_s8n_tensorop_warpspecialized_pingpong_fp8_fastaccum_epi_nosmem ${other}"
    assert library.SubstituteTemplate("${name} ${other}", values) == expected
