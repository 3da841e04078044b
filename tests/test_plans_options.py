"""A plan's options are honoured or refused, and its kernels are built with no arrays."""

import numpy as np
import pytest
from helpers import E4M3, Strided, assert_product, place, random_array

import falchion as fl
from falchion.core.target import TYPICAL

ROW, COLUMN = fl.LayoutType.RowMajor, fl.LayoutType.ColumnMajor
SIMT, TENSOR_OP = fl.OpcodeClass.Simt, fl.OpcodeClass.TensorOp
Schedule = fl.KernelScheduleType
RNG = np.random.default_rng(0)

pytestmark = pytest.mark.usefixtures("on_the_cpu")


@pytest.fixture
def where(kernel_device, on_the_cpu, monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", kernel_device)
    if gemm().cc != 90:
        pytest.skip("needs a Hopper GPU")
    return kernel_device


def gemm(element=np.float16, **keywords):
    return fl.Gemm(**{"element": element, "layout": ROW} | keywords)


def check_run(plan, device, dtype=np.float16, order="row", precision=None, sizes=(72, 136, 160), out=None):
    """Returns the config that ran."""
    m, n, k = sizes
    a, b = random_array(RNG, (m, k), dtype), random_array(RNG, (k, n), dtype)
    d = Strided(device, (m, n), out or dtype, order=order)
    plan.run(place(a, device), place(b, device), d.array, d.array)
    assert_product(d.read(), a, b, precision)
    return plan.operation.config


def built():
    return fl.stats().compiles + fl.stats().cache_hits


def test_every_way_to_declare_a_plan_gives_one_kernel():
    a, b, d = (
        np.zeros((2, 3), np.float16, "F"),
        np.zeros((3, 4), np.float16),
        np.zeros((2, 4), np.float32, "F"),
    )
    half, single = fl.DataType.f16, fl.DataType.f32
    plans = [
        fl.Gemm(a, b, d, d),
        fl.Gemm(B=b, C=d, D=d, element_A=half, layout_A=COLUMN, element_accumulator=np.float32),
        fl.Gemm(element=half, layout=COLUMN, element_C=single, element_D=single, layout_B=ROW),
        fl.Gemm(element_A=half, element_B=half, element_D=single, layout_A=COLUMN, layout_C="column_major"),
    ]
    sources = [plan.construct(None, 8, 8, 4).rt_module.emit() for plan in plans]
    assert len(set(sources)) == 1 and gemm().construct().rt_module.emit() not in sources


def test_the_operation():
    plan = gemm(layout_B=COLUMN, element_D=np.float32)
    tile = {"threadblock_shape": (128, 64, 32), "stages": 5, "cluster_shape": (2, 1, 1)}
    operation = plan.construct(tile | {"kernel_schedule": Schedule.TmaWarpSpecializedPingpong})
    assert operation.procedural_name() == "falchion_sm90_f16_f16_f32_128x64x32_2x1x1_5_tnt_pingpong"
    assert "stages = 5;" in operation.rt_module.emit() and operation.arch == 90
    described = operation.tile_description
    assert (described.threadblock_shape, described.warp_count) == ([128, 64, 32], [4, 1, 1])
    assert plan.construct(described).rt_module.emit() == operation.rt_module.emit()
    assert (plan.tile_description, plan.operation) == (None, None)


def test_alignments_are_those_of_real_arrays():
    plan = gemm()
    assert not plan.construct(None, 8, 8, 8).program.copies
    assert [copy[0] for copy in plan.construct(alignment_B=4).program.copies] == ["b"]
    assert not plan.construct(alignment_C=1).problem.epilogue.outputs[0].has_aligned_rows
    for alignment in (16, 3, 0, "8"):
        with pytest.raises(fl.ArgumentError, match=r"alignment_A is .* up to 8 for float16"):
            plan.construct(alignment_A=alignment)


def test_compile_keeps_its_tile_and_leaves_run_nothing_to_build(where, capsys):
    plan = gemm()
    tile = next(x for x in plan.tile_descriptions() if x.threadblock_shape == [64, 64, 64])
    operation, before = plan.compile(tile, print_module=True), built()
    assert (
        plan.operation is operation and plan.tile_description is tile and operation.tile_description == tile
    )
    assert operation.rt_module.emit() in capsys.readouterr().out
    for sizes in [(72, 136, 160), (8, 8, 2048)]:
        check_run(plan, where, sizes=sizes)
        assert plan.operation.rt_module.emit() == operation.rt_module.emit()
    assert built() == before


def test_compile_goes_by_the_plans_own_arrays(where):
    a, b = random_array(RNG, (40, 64), np.float16), random_array(RNG, (64, 24), np.float16)
    d = np.zeros((40, 24), np.float16)
    plan = fl.Gemm(a, b, d, d)
    plan.compile()
    before = built()
    assert_product(plan.run().D, a, b)
    assert built() == before


def test_compile_leaves_prologues_to_the_first_run():
    plan = gemm()
    plan.prologue_B = lambda b, shift: b + shift
    assert plan.compile().problem.prologues == (None, None)
    plan.bind(shift=1)
    a, b = np.ones((8, 16), np.float16), np.ones((16, 8), np.float16)
    assert_product(plan.run(a, b).D, a, b + 1)
    assert plan.operation.problem.prologues[1]


def test_compile_for_a_gpu_that_is_not_there(monkeypatch, tmp_path):
    monkeypatch.setenv("FALCHION_CACHE_DIR", str(tmp_path))
    before = fl.stats().compiles
    assert gemm().compile().arch == 90 and fl.stats().compiles == before
    plan = gemm(cc=86)
    operation = plan.compile({"threadblock_shape": [32, 64, 32]})
    assert (operation.arch, operation.target.arch, fl.stats().compiles) == (80, "sm_86", before + 1)
    assert_product(plan.run(*(x := [random_array(RNG, (8, 8), np.float16)] * 2)).D, *x)


@pytest.mark.parametrize(
    ("keywords", "cc", "current_cc", "opclass"),
    [
        ({}, 90, 90, TENSOR_OP),
        ({"kernel_cc": 80}, 90, 80, TENSOR_OP),
        ({"kernel_cc": 75}, 90, 75, TENSOR_OP),
        ({"element": np.float64, "kernel_cc": 90}, 90, 80, TENSOR_OP),
        ({"element": np.float32}, 90, 80, SIMT),
        ({"element": fl.DataType.tf32}, 90, 90, TENSOR_OP),
        ({"cc": 70}, 70, 70, TENSOR_OP),
        ({"cc": 89}, 89, 80, TENSOR_OP),
        ({"cc": 100}, 100, 80, TENSOR_OP),
    ],
)
def test_capabilities(keywords, cc, current_cc, opclass):
    plan = gemm(**keywords)
    assert (plan.cc, plan.current_cc, plan.opclass) == (cc, current_cc, opclass)


def test_a_plan_follows_the_device(monkeypatch):
    plan = gemm()
    plan.tile_description = {"threadblock_shape": [64, 64, 32], "stages": 3}
    check_run(plan, "cpu")
    monkeypatch.setenv("FALCHION_DEVICE", "emulator:sm86")
    config = check_run(plan, "emulator")
    assert (plan.cc, config.family, config.tile, config.stages) == (86, "sm80", (64, 64, 32), 3)


def test_kernel_cc_and_opclass_choose_the_family(where):
    plan = gemm(kernel_cc=80)
    plan.tile_description = {"threadblock_shape": [64, 64, 32], "stages": 3}
    assert check_run(plan, where).family == "sm80"
    plan.opclass = "simt"
    assert (plan.opclass, check_run(plan, where).family) == (SIMT, "simt")


def test_f32_is_rounded_only_on_request(where):
    plan, eye = gemm(np.float32), np.eye(64, dtype=np.float32)
    plan.tile_description = {"threadblock_shape": [64, 64, 16]}
    a = np.full((64, 64), 1 + 2.0**-12, np.float32)
    assert (plan.run(a, eye, a).D == a).all()
    plan.opclass = "tensor_op"
    assert (plan.run(a, eye, a).D == 1).all()
    check_run(plan, where, np.float32, precision="tf32")
    plan.math_operation = fl.MathOperation.multiply_add_fast_f32
    assert (plan.run(a, eye, a).D == a).all() and plan.opclass is TENSOR_OP
    check_run(plan, where, np.float32, precision="3xtf32")
    assert gemm(fl.DataType.tf32).construct().problem.precision == "tf32"


def test_fp8_sums_are_promoted_unless_the_schedule_says_otherwise():
    plan = gemm(E4M3, element_D=np.float16)
    assert all("promotes = true" in plan.construct(x).rt_module.emit() for x in plan.tile_descriptions()[:3])
    operation = plan.construct({"kernel_schedule": Schedule.TmaWarpSpecializedPingpongFP8FastAccum})
    assert "promotes = false" in operation.rt_module.emit() and operation.config.schedule == "pingpong"
    assert operation.tile_description.kernel_schedule is Schedule.TmaWarpSpecializedPingpongFP8FastAccum


def test_math_operations():
    assert gemm().math_operation is fl.MathOperation.multiply_add
    assert gemm(element_A=np.int8).math_operation is fl.MathOperation.multiply_add_mixed_input_upcast
    plan = gemm(np.uint8, element_D=np.int32)
    plan.math_operation = "multiply_add_saturate"
    row = np.full((1, 33026), 255, np.uint8)
    assert plan.run(row[:, 1:], row[:, 1:].T).D == 33025 * 255**2
    with pytest.raises(fl.ConfigError, match="K is 33026, at which accumulators may wrap"):
        plan.run(row, row.T)


def test_shapes_are_in_terms_of_m_and_n_whichever_way_d_lies(where):
    plan = gemm(layout_C=COLUMN)
    plan.tile_description = {"threadblock_shape": [64, 128, 64], "cluster_shape": [1, 2, 1]}
    for order, expected in {
        "column": (True, (128, 64, 64), (2, 1)),
        "row": (False, (64, 128, 64), (1, 2)),
    }.items():
        config, described = check_run(plan, where, order=order), plan.operation.tile_description
        assert (config.swap, config.tile, config.cluster) == expected
        assert (described.threadblock_shape, described.cluster_shape) == ([64, 128, 64], [1, 2, 1])


@pytest.mark.parametrize(
    ("tile", "expected"),
    [
        (
            {"threadblock_shape": [128, 128, 32], "warp_count": [2, 2, 1], "stages": 3},
            {"stages": 3, "split_k": 1},
        ),
        ({"threadblock_shape": [16, 64, 64]}, {"family": "sm90", "swap": True, "tile": (64, 16, 64)}),
        ({"threadblock_shape": [32, 32, 64]}, {"family": "sm80", "tile": (32, 32, 64)}),
        ({"kernel_schedule": Schedule.Multistage}, {"family": "sm80"}),
        ({"kernel_schedule": Schedule.Tma, "stages": 0}, {"family": "sm90"}),
        ({"kernel_schedule": Schedule.CpAsyncWarpSpecializedPingpong}, {"schedule": "pingpong"}),
        ({"kernel_schedule": Schedule.TmaWarpSpecializedCooperative}, {"schedule": "cooperative"}),
        ({"tile_scheduler": fl.TileSchedulerType.StreamK}, {"stream_k": True}),
        ({"tile_scheduler": fl.TileSchedulerType.Persistent}, {"stream_k": False, "split_k": 1}),
        ({"cluster_shape": [2, 2, 1], "instruction_shape": [16, 8, 16]}, {"cluster": (2, 2)}),
        ({"epilogue_schedule": fl.EpilogueScheduleType.NoSmemWarpSpecialized}, {"family": "sm90"}),
    ],
)
def test_tile_fields(tile, expected):
    for given in (tile, fl.TileDescription(**tile)):
        plan = gemm()
        plan.tile_description = given
        assert plan.construct().config.given().items() >= expected.items()


def test_a_tile_can_be_changed_in_parts_or_in_place():
    plan = gemm()
    plan.tile_description = {"threadblock_shape": (128, 64, 64)}
    plan.tile_description = {"stages": 3}
    assert plan.construct().config.given().items() >= {"tile": (128, 64, 64), "stages": 3}.items()
    plan.tile_description.threadblock_shape[1] = 128
    assert check_run(plan, "cpu").tile == (128, 128, 64)
    plan.tile_description.stages = 100
    with pytest.raises(fl.ConfigError, match="stages is 100"):
        check_run(plan, "cpu")
    plan.tile_description = None
    assert check_run(plan, "cpu") == check_run(gemm(), "cpu")


def test_swizzles(where):
    plan = gemm()
    assert plan.swizzling_functor is None
    plan.tile_description = {"threadblock_shape": [64, 64, 64], "cluster_shape": [1, 1, 1]}
    bands = {getattr(fl.swizzle, f"IdentitySwizzle{n}"): n for n in (1, 2, 4, 8)} | {
        fl.swizzle.HorizontalSwizzle: 1
    }
    for swizzle, band in bands.items():
        plan.swizzling_functor = swizzle
        assert (plan.swizzling_functor, check_run(plan, where, sizes=(584, 72, 8)).band) == (swizzle, band)
    plan.swizzling_functor = fl.swizzle.ThreadblockSwizzleStreamK
    assert check_run(plan, where, sizes=(136, 136, 512)).stream_k


@pytest.mark.parametrize(
    ("keywords", "name", "value", "message"),
    [
        (
            {"cc": 86},
            "tile_description",
            {"threadblock_shape": [128, 128, 64], "stages": 4},
            "131072 bytes.* 101376",
        ),
        ({"cc": 80}, "tile_description", {"cluster_shape": [2, 1, 1]}, "only sm90 has clusters"),
        (
            {"cc": 80},
            "tile_description",
            {"kernel_schedule": Schedule.Tma},
            "cc=80 needs sm80 or simt; .*Tma needs",
        ),
        ({"cc": 120}, "tile_description", {"tile_scheduler": "persistent"}, "needs a Hopper GPU"),
        ({"element": np.float32}, "tile_description", {"kernel_schedule": "Tma"}, "would round f32"),
        ({}, "tile_description", {"kernel_schedule": Schedule.TmaWarpSpecializedFP8FastAccum}, "is for fp8"),
        ({}, "tile_description", {"threadblock_shape": [100, 128, 64]}, "is not possible"),
        ({}, "tile_description", {"threadblock_shape": [128, 128]}, "three positive integers"),
        ({}, "tile_description", {"warp_count": [2, 2, 0]}, "warp_count is"),
        ({}, "tile_description", {"cluster_shape": [1, 1, 2]}, "1 along K"),
        ({}, "tile_description", {"stages": -1}, "stages is -1"),
        ({}, "tile_description", {"epilogue_schedule": Schedule.Tma}, "epilogue_schedule is"),
        ({}, "tile_description", {"math_instruction": 1}, "math_instruction is"),
        ({}, "tile_description", {"tile": [64, 64, 64]}, r"has \['tile'\]"),
        ({}, "tile_description", [64, 64, 64], "expected a TileDescription or a dict"),
        ({"cc": 75, "element": np.float32}, "opclass", TENSOR_OP, "do not multiply f32"),
        ({}, "opclass", "wmma", "opclass is 'wmma'"),
        ({}, "math_operation", "multiply_add_fast_f32", "is for float32"),
        ({}, "math_operation", "multiply_add_saturate", "is for 8-bit integer"),
        ({}, "math_operation", "multiply_add_mixed_input_upcast", "one 8-bit and one 16-bit"),
        ({}, "swizzling_functor", fl.swizzle.StridedDgradIdentitySwizzle1, "swizzling_functor is"),
    ],
)
def test_an_option_is_refused_when_set_and_changes_nothing(keywords, name, value, message):
    plan = gemm(**keywords)
    before = getattr(plan, name), plan.construct().config
    with pytest.raises(fl.Error, match=message):
        setattr(plan, name, value)
    assert (getattr(plan, name), plan.construct().config) == before


def test_changing_the_opclass_drops_a_tile_of_the_other_class():
    plan = gemm()
    for opclass in (TENSOR_OP, SIMT, TENSOR_OP):
        plan.opclass = opclass
        tiles = plan.tile_descriptions()
        assert {tile.math_instruction.opcode_class for tile in tiles} == {opclass}
        assert plan.tile_description is None and plan.compile(tiles[-1]).tile_description == tiles[-1]


@pytest.mark.parametrize("cc", TYPICAL)
@pytest.mark.parametrize(("element", "layout"), [(np.float16, ROW), (np.int8, COLUMN), (np.float64, ROW)])
def test_every_listed_tile_selects_a_kernel_of_its_own(cc, element, layout):
    plan = gemm(element, layout=layout, cc=cc)
    tiles = plan.tile_descriptions()
    operations = [plan.construct(tile) for tile in tiles]
    assert tiles and [operation.tile_description for operation in operations] == tiles
    assert len({operation.rt_module.emit() for operation in operations}) == len(tiles)
    assert f"threadblock_shape: {tiles[0].threadblock_shape}" in str(tiles[0])


def test_any_hopper_tile_can_be_turned_to_stream_k():
    plan = gemm()
    for tile in plan.tile_descriptions():
        tile.kernel_schedule = Schedule.TmaWarpSpecializedCooperative
        tile.epilogue_schedule = fl.EpilogueScheduleType.TmaWarpSpecializedCooperative
        tile.tile_scheduler = fl.TileSchedulerType.StreamK
        assert plan.construct(tile).config.stream_k


def test_listed_tiles_run(where):
    """A sample, as each costs a compile."""
    plan = gemm()
    for tile in plan.tile_descriptions()[::17]:
        plan.tile_description = tile
        check_run(plan, where)
        assert plan.operation.tile_description == tile
