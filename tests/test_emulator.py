"""The emulator's instructions against the hardware's documented layouts, and the device around them."""

import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from emulator_helpers import HEADERS, WORKSPACE_BYTES, Call

from falchion.codegen.params import Pointer, TensorMap
from falchion.core.dtypes import U8, as_dtype
from falchion.core.errors import ArgumentError, CompileError, DeviceError, KernelError
from falchion.core.stats import stats
from falchion.core.tensor import WORKSPACE, Tensor
from falchion.devices import emulator
from falchion.devices.emulator import EmulatorDevice


def random(shape, dtype, seed=0):
    rng, dtype = np.random.default_rng(seed), as_dtype(dtype, "dtype")
    if dtype.is_float:
        return rng.standard_normal(shape).astype(dtype.numpy)
    return rng.integers(0, 256, shape).astype(dtype.numpy)


def as_tensor_cores_see(values):
    if values.dtype == np.float32:
        values = (values.view(np.uint32) & ~np.uint32(0x1FFF)).view(np.float32)
    return values.astype(np.float64)


# Only `hw::mma` uses these, and the emulator replaces that whole.
INSIDE_WRAPPERS = {"widen_fp8", "mma_widened", "FL_MMA_FP8_BODY"}


def sum_type(operand):
    return {"i8": "i32", "u8": "i32", "f64": "f64"}.get(operand, "f32")


def assert_product(d, a, b):
    a, b = as_tensor_cores_see(a), as_tensor_cores_see(b)
    unit = 0 if d.dtype == np.int32 else np.finfo(d.dtype).eps
    assert np.all(np.abs(d - a @ b.T) <= 8 * unit * (np.abs(a) @ np.abs(b).T))


@pytest.mark.parametrize("header", HEADERS, ids=lambda path: path.name)
def test_everything_in_hw_has_an_emulated_version(header):
    declared = r"^(?:FL_DEVICE \S+|constexpr \w+|struct|#define(?= FL_(?:UNROLL|KERNEL|WGMMA|MMA_F))) (\w+)"
    names = set(re.findall(declared, header.read_text(), re.MULTILINE))
    emulated = (Path(emulator.__file__).parent / "hw" / header.name).read_text()
    assert names
    assert names - INSIDE_WRAPPERS <= set(re.findall(r"\w+", emulated))


WGMMAS = [
    *[("f16", "f16", width, *majors) for width in (32, 64, 128) for majors in [(0, 1), (1, 0)]],
    ("bf16", "bf16", 128, 1, 1),
    ("f32", "f32", 128, 0, 0),
    ("e4m3", "e5m2", 64, 0, 0),
    ("e5m2", "e4m3", 128, 0, 0),
    ("i8", "u8", 32, 0, 0),
    ("u8", "i8", 128, 0, 0),
]
WGMMA_SOURCE = """
// Boxes have rows of Width bytes. K spans one such row, whichever way the operand lies.
template <class T, int Width, int Extent, bool MnMajor>
struct Side {
  static constexpr int span = Width / sizeof(T), box_bytes = span * Width;
  static void load(u32 to, const TensorMap& map, u32 barrier) {
    for (int i = 0; i < (MnMajor ? Extent / span : 1); ++i)
      tma_load(to + i * box_bytes, map, {i * span, 0, 0}, barrier);
  }
  static u64 slice(u32 tile, int i) {
    return matrix_descriptor(tile + i * (MnMajor ? 16 * Width : 32), box_bytes, 8 * Width, Width);
  }
};
template <class Sum, class A, class B, int Width, bool MnMajorA, bool MnMajorB>
void product(const Params& p) {
  using Left = Side<A, Width, 64, MnMajorA>;
  using Right = Side<B, Width, 128, MnMajorB>;
  const u32 a = shared_base(), b = a + 8192, barrier = b + 16384;
  const int t = thread_index();
  await_earlier_kernels();
  if (t == 0) {
    barrier_init(barrier, 1);
    fence_barrier_init();
    barrier_arrive_expecting(barrier, (64 + 128) * Width);
    Left::load(a, p.a, barrier);
    Right::load(b, p.b, barrier);
  }
  sync_block();
  barrier_wait(barrier, 0);
  Sum d[64];
  for (Sum& sum : d) sum = 99;
  wgmma_fence();
  for (int i = 0; i < Width / 32; ++i)
    Wgmma<128, Sum, A, B, MnMajorA, MnMajorB>::multiply(d, Left::slice(a, i), Right::slice(b, i), i > 0);
  wgmma_commit();
  wgmma_wait<1>();
  if (d[0] != 99) __trap();  // Nothing may have landed yet.
  wgmma_wait<0>();
  for (int i = 0; i < 64; ++i) {
    const int row = t / 32 * 16 + t % 32 / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + t % 4 * 2 + i % 2;
    store_global(reinterpret_cast<Sum*>(p.d) + row * 128 + column, d[i]);
  }
}
""" + "".join(
    f"FL_KERNEL(test{i}, 128, 1) {{ product<{sum_type(case[0])}, {', '.join(map(str, case))}>(p); }}\n"
    for i, case in enumerate(WGMMAS)
)


@pytest.mark.parametrize("case", WGMMAS, ids=str)
def test_wgmma_multiplies_what_tma_loaded(case):
    a_type, b_type, width, a_mn_major, b_mn_major = case
    k = width // as_dtype(a_type, "a").size
    a, b, d = random((64, k), a_type), random((128, k), b_type, 1), random((64, 128), sum_type(a_type))
    call = Call()

    def operand(values, mn_major):
        stored = np.ascontiguousarray(values.T) if mn_major else values
        return TensorMap(call.tensor(stored[None]), (len(stored), k))

    members = {"a": operand(a, a_mn_major), "b": operand(b, b_mn_major), "d": call.bytes_of(d, True)}
    call.run(WGMMA_SOURCE, members, f"test{WGMMAS.index(case)}", threads=128, shared_bytes=24584)
    assert_product(d, a, b)


MMAS = [("f16", "f16"), ("bf16", "bf16"), ("f32", "f32"), ("f64", "f64"), ("i8", "u8"), ("u8", "i8")]
MMA_SOURCE = """
// A is 16 rows and B is 8 rows, of 32 bytes.
template <class Sum, class A, class B>
void product(const Params& p) {
  await_earlier_kernels();
  const int lane = lane_index(), g = lane / 4, t = lane % 4;
  const auto word = [&](const u8* rows, int row, int half) {
    const int byte = same<A, f64> ? 8 * t + 4 * half : 4 * t + 16 * half;
    return load_global(reinterpret_cast<const u32*>(rows + 32 * row + byte));
  };
  copy_async(shared_base() + 16 * lane, p.a + 16 * lane, 16);
  commit_copies();
  wait_for_copies<0>();
  sync_warp();
  Bytes16 a = load_matrices<false>(shared_base() + lane % 16 * 32 + lane / 16 * 16);
  if (same<A, f64>) a = {word(p.a, g, 0), word(p.a, g, 1), word(p.a, g + 8, 0), word(p.a, g + 8, 1)};
  Sum d[4] = {};
  mma<A, B>(d, a, {word(p.b, g, 0), word(p.b, g, 1)});
  for (int i = 0; i < 4; ++i)
    store_global(reinterpret_cast<Sum*>(p.d) + (g + i / 2 * 8) * 8 + 2 * t + i % 2, d[i]);
}
FL_KERNEL(transpose, 32, 1) {
  await_earlier_kernels();
  const u32 row = shared_base() + 16 * lane_index();
  store_shared(row, load_global(reinterpret_cast<const Bytes16*>(p.a) + lane_index()));
  sync_warp();
  store_matrices(row + 512, load_matrices<true>(row));
  sync_warp();
  store_global(reinterpret_cast<Bytes16*>(p.d) + lane_index(), load_shared<Bytes16>(row + 512));
}
""" + "".join(f"FL_KERNEL({a}_{b}, 32, 1) {{ product<{sum_type(a)}, {a}, {b}>(p); }}\n" for a, b in MMAS)


def run_warp(name, a, b, d, capability=90):
    call = Call()
    members = {"a": call.bytes_of(a), "b": call.bytes_of(b), "d": call.bytes_of(d, True)}
    call.run(MMA_SOURCE, members, name, capability, shared_bytes=1024)


@pytest.mark.parametrize(("a_type", "b_type"), MMAS)
def test_mma_multiplies_what_ldmatrix_loaded(a_type, b_type):
    k = 32 // as_dtype(a_type, "a").size
    a, b, d = random((16, k), a_type), random((8, k), b_type, 1), random((16, 8), sum_type(a_type))
    run_warp(f"{a_type}_{b_type}", a, b, d)
    assert_product(d, a, b)


def test_a_transposing_ldmatrix_and_stmatrix_transpose():
    a, d = np.arange(256, dtype=np.uint16).reshape(4, 8, 8), np.zeros((4, 8, 8), np.uint16)
    run_warp("transpose", a, a, d)
    np.testing.assert_array_equal(d, a.transpose(0, 2, 1))


@pytest.mark.parametrize(
    ("name", "lacking"), [("f16_f16", r"needs sm80 \(mma"), ("transpose", r"needs sm90 \(store_matrices")]
)
def test_an_older_gpu_lacks_newer_instructions(name, lacking):
    a = np.zeros(512, np.uint8)
    with pytest.raises(KernelError, match=f"sm75 lacks this instruction, which {lacking}"):
        run_warp(name, a, a, a.copy(), capability=75)


TMA_SOURCE = """
// Each block of the cluster fetches eight rows of the box for both. Then it dumps and stores its own copy.
FL_KERNEL(test, 32, 1) {
  const u32 tile = shared_base(), barrier = tile + 2048, rank = block_index();
  await_earlier_kernels();
  if (thread_index() == 0) barrier_init(barrier, 1), fence_barrier_init();
  sync_cluster();
  if (elect_one()) {
    barrier_arrive_expecting(barrier, 16 * p.width);
    tma_multicast(tile + rank * 8 * p.width, p.from, {p.column, p.row + 8 * int(rank), 1, 2}, barrier, 3);
    barrier_wait(barrier, 0);
    for (int i = 0; i < 16 * p.width; ++i)
      store_global(p.raw + rank * 16 * p.width + i, load_shared<u8>(tile + i));
    tma_store(p.to, {4, 3, int(rank)}, tile);
    commit_tma_stores();
    wait_for_tma_stores<0>();
  }
}
"""


@pytest.mark.parametrize("width", [16, 32, 64, 128])
@pytest.mark.parametrize(("row", "column", "rounds"), [(-3, -4, False), (9, 8, True)])
def test_tma_swizzles_fills_with_zeros_multicasts_and_clips(width, row, column, rounds):
    columns = width // 4
    stored = random((3, 1, 20, 16), "f32")
    source = np.broadcast_to(stored[..., :11], (3, 2, 20, 11))
    raw, padded = np.ones((2, 16 * width), np.uint8), np.full((2, 20, 24), 7, np.float32)
    call = Call()
    members = {
        "from": TensorMap(call.tensor(source), (8, columns), rounds),
        "to": TensorMap(call.tensor(padded[:, :15, :20]), (16, columns)),
        "raw": call.bytes_of(raw, True),
        **{name: call.scalar(value) for name, value in [("width", width), ("row", row), ("column", column)]},
    }
    call.run(TMA_SOURCE, members, blocks=2, cluster=2, shared_bytes=2056)

    box = np.pad(source[2, 1], 40)[40 + row :, 40 + column :][:16, :columns].copy()
    if rounds:
        fraction, exponent = np.frexp(box)
        box = np.ldexp(np.rint(fraction * 2**11), exponent - 11)
    address = np.arange(16 * width)
    swizzled = address ^ (address // 128 % (width // 16) * 16)
    np.testing.assert_array_equal(raw[:, swizzled], [box.view(np.uint8).ravel()] * 2)
    expected = np.full_like(padded, 7)
    expected[:, 3:15, 4 : min(20, 4 + columns)] = box[:12, :16]
    np.testing.assert_array_equal(padded, expected)


def test_conversions_match_numpy():
    source = """
    FL_KERNEL(test, 1, 1) {
      await_earlier_kernels();
      for (int i = 0; i < p.count; ++i) {
        const f32 x = load_global(p.values + i);
        const u32 results[] = {pack_halves<f16>(0, x) >> 16, pack_halves<bf16>(x, 0), pack_e4m3(x, 0),
                               u32(round_to_i32(x)), bit_cast<u32>(widen_f16(u16(i)))};
        for (int j = 0; j < 5; ++j) store_global(p.results + j * p.count + i, results[j]);
      }
    }"""
    # Every pattern of the high half, with low halves on and beside the ties of each type.
    lows = np.array([0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001], np.uint32)
    values = (np.arange(2**16, dtype=np.uint32) << 16 | lows[:, None]).ravel().view(np.float32)
    results, call = np.zeros((5, len(values)), np.uint32), Call()
    members = {"values": Pointer(call.tensor(values)), "results": Pointer(call.tensor(results), True)}
    call.run(source, {**members, "count": call.scalar(len(values))}, threads=1)

    with np.errstate(all="ignore"):
        narrow = [(np.float16, values), (ml_dtypes.bfloat16, values)]
        narrow.append((ml_dtypes.float8_e4m3fn, values.clip(-448, 448)))
        for bits, (dtype, wide) in zip(results, narrow, strict=False):
            got = bits.astype(f"u{np.dtype(dtype).itemsize}").view(dtype)
            np.testing.assert_array_equal(got.astype(np.float32), wide.astype(dtype).astype(np.float32))
        integers = np.nan_to_num(np.rint(values.astype(np.float64))).clip(-(2**31), 2**31 - 1)
        np.testing.assert_array_equal(results[3].view(np.int32), integers)
        halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
        np.testing.assert_array_equal(results[4, : 2**16].view(np.float32), halves.astype(np.float32))


SMALL_SOURCE = """
FL_KERNEL(tickets, 1024, 1) {
  await_earlier_kernels();
  const int me = block_index() * 1024 + thread_index();
  sync_block();
  store_global(p.out + 1 + atomic_add(p.out, 1), shuffle_xor(me, 1) ^ 1);
}
FL_KERNEL(untouched, 32, 1) {
  await_earlier_kernels();
  store_global(p.out, load_shared<i32>(shared_base()));
  store_global(p.out + 1, i32(load_global(p.scratch + 255)));
  store_global(p.out + 2, FL_ARCH);
  if (thread_index() == 3) printf("thread %d says %.1f\\n", thread_index(), sqrtf(2.25f));
}
FL_KERNEL(endless, 32, 1) {
  if (thread_index() == 0) for (int i = 0; i < 100000; ++i) printf("spinning\\n");
  for (;;) sync_warp();
}
"""


def run_small(name, **launch):
    out, call = np.zeros(1 + 3 * 1024, np.int32), Call()
    scratch = Tensor(WORKSPACE, U8, (WORKSPACE_BYTES,), (1,))
    call.run(
        SMALL_SOURCE, {"out": Pointer(call.tensor(out), True), "scratch": Pointer(scratch)}, name, **launch
    )
    return out.tolist()


def order_of_threads():
    return run_small("tickets", blocks=3, threads=1024)[1:]


def test_the_seed_alone_decides_the_order_of_threads(monkeypatch):
    orders = []
    for seed in ("1", "2", "1"):
        monkeypatch.setenv("FALCHION_EMULATOR_SEED", seed)
        orders.append(order_of_threads())
        assert sorted(orders[-1]) == list(range(3 * 1024))
    assert orders[0] == orders[2] != orders[1]
    monkeypatch.setenv("FALCHION_EMULATOR_SEED", "lucky")
    with pytest.raises(ArgumentError, match="FALCHION_EMULATOR_SEED is 'lucky'"):
        order_of_threads()


def test_python_threads_can_launch_at_once():
    alone = order_of_threads()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: order_of_threads(), range(12))) == [alone] * 12


@pytest.mark.parametrize("capability", [75, 90])
def test_memory_starts_poisoned_and_printf_works(capability, capfd):
    launches = stats().launches
    assert run_small("untouched", shared_bytes=4, capability=capability)[:3] == [-1, 255, 10 * capability]
    assert capfd.readouterr().out == "thread 3 says 1.5\n"
    assert stats().launches == launches + 1


def test_ctrl_c_ends_an_endless_kernel():
    script = (
        "import signal, test_emulator; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "try: test_emulator.run_small('endless')\n"
        "except KeyboardInterrupt: print('then', test_emulator.order_of_threads().count(5))"
    )
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "spinning\n"
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=120)[0].endswith("then 1\n")
        finally:
            child.kill()


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        (
            {"capability": 86, "shared_bytes": 100 * 1024},
            "102400 bytes of shared memory; sm86 allows 0 to 101376",
        ),
        ({"capability": 80, "blocks": 2, "cluster": 2}, "2 blocks in a cluster; sm80 allows 1 to 1"),
        ({"blocks": 3, "cluster": 2}, "3 blocks in clusters of 2"),
        ({"blocks": 0}, "0 blocks"),
        ({"threads": 1056}, "1056 threads"),
        ({"threads": 64}, "more threads than FL_KERNEL declares"),
    ],
)
def test_a_launch_beyond_the_limits_is_refused(launch, message):
    with pytest.raises(KernelError, match=f"kernel untouched.*{message}"):
        run_small("untouched", **launch)


@pytest.mark.parametrize(
    ("view", "box", "message"),
    [
        (np.s_[0], (8, 16), "has rank 2"),
        (np.s_[:, :0], (8, 16), "has extents"),
        (np.s_[:, ::-1], (8, 16), "has byte strides"),
        (np.s_[:, :, ::2], (8, 16), "has rows that are not contiguous"),
        (np.s_[:, :, 1:], (8, 16), "starts at 0x"),
        (np.s_[:], (257, 16), "has a box of"),
        (np.s_[:], (8, 128), "has box rows of 256 bytes"),
    ],
)
def test_a_tensor_map_beyond_the_limits_is_refused(view, box, message):
    call = Call()
    tensor_map = TensorMap(call.tensor(np.zeros((2, 8, 64), np.float16)[view]), box)
    with pytest.raises(KernelError, match=f"the tensor map p.a.map {message}"):
        call.run("FL_KERNEL(test, 32, 1) {}", {"a": {"map": tensor_map}})


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler --flag")
    with pytest.raises(DeviceError, match=r"needs a C\+\+17 compiler, but CXX names 'no-such-compiler'"):
        EmulatorDevice(90)
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    with pytest.raises(DeviceError, match=r"none of .* is on PATH. Install g\+\+"):
        EmulatorDevice(90)


def test_a_compile_error_has_the_compilers_words():
    call = Call()
    with pytest.raises(CompileError, match=r"kernel\.cpp:\d+.*misspelt"):
        call.run("FL_KERNEL(test, 32, 1) { misspelt = 1; }", {"x": call.scalar(0)})
