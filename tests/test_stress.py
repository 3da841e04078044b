"""Many calls rather than special ones. These run briefly, and at full size with `--stress`."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fold_helpers
import numpy as np
import pytest
from conv_helpers import KINDS, random_layer, random_layouts
from gathered_helpers import check_along_k, check_along_m
from grouped_helpers import check_list, check_split_k, check_split_m
from helpers import BF16, Strided, assert_product, check_product, gpu_torch, place, random_array
from matmul_helpers import PAIRINGS, random_layout
from scaled_helpers import assert_scaled_product, random_scaled

import falchion as fl

THREADS = 8


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(100 if metafunc.config.getoption("stress") else 6))


def matmuls(device, rng, a_type, b_type, out_type, precision):
    layouts = [random_layout(rng, 3) for _ in range(3)]
    while True:
        batch, (m, n, k) = rng.integers(1, 3), rng.integers(1, 2 ** rng.integers(3, 10, 3))
        a, b = random_array(rng, (batch, m, k), a_type), random_array(rng, (batch, k, n), b_type)
        yield check_product(device, a, b, out_type, layouts, precision=precision)


def convolutions(device, rng, *_):
    kind, layouts = KINDS[rng.integers(3)], random_layouts(rng)
    while True:
        yield random_layer(rng.integers(2**31), np.float16).check(kind, device, layouts)


def groups(device, rng, *_):
    check = rng.choice([check_split_m, check_split_k, check_list])
    while True:
        yield check(device, rng)


def gathers(device, rng, *_):
    check = rng.choice([check_along_m, check_along_k])
    while True:
        yield check(device, rng, None)


def folds(device, rng, *_):
    """Halves, short reductions, logsumexp and argmax."""
    function = rng.choice(fold_helpers.FUSED)
    while True:
        yield fold_helpers.check(device, function, m=int(rng.integers(2, 400)), k=8 * int(rng.integers(1, 9)))


def scales(device, rng, *_):
    """Quantised weights beside bf16, or fp8 on both sides."""
    kind = rng.choice(["int4", "uint4", "e2m1", "int8", "e4m3", "e4m3"])
    zeros, is_fp8 = np.uint8 if kind == "uint4" else None, kind == "e4m3"
    while True:
        m, n, k = map(int, rng.integers(1, 2 ** rng.integers(3, 10, 3)) * [1, 1, 2])
        w, right = random_scaled(
            rng, device, kind, (n, k), (1 + 127 * is_fp8, 128), np.float32 if is_fp8 else BF16, zeros
        )
        out = Strided(device, (m, n), np.float32)
        if is_fp8:
            x, left = random_scaled(rng, device, kind, (m, k), (1, 128))
            fl.matmul(x, w.T, out=out.array, device=device)
            yield assert_scaled_product(out.read(), left, right.T)
        else:
            x = random_array(rng, (m, k), BF16)
            fl.matmul(place(x, device), w.T, out=out.array, device=device)
            yield assert_product(out.read(), x, right.astype(np.float32).astype(BF16).T)


FAMILIES = [matmuls, convolutions, groups, scales, gathers, folds, matmuls, convolutions]


def test_random_problems_between_guard_bands(kernel_device, seed, pytestconfig):
    """A seed's problems have one operation, and mostly one kind of layout, so that they share kernels."""
    rng = np.random.default_rng(seed)
    family = FAMILIES[seed % len(FAMILIES)]
    checks = family(kernel_device, rng, *PAIRINGS[rng.integers(len(PAIRINGS))])
    for _ in range(100 if pytestconfig.getoption("stress") else 2):
        next(checks)


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.gpu
def test_threads_with_changing_shapes_and_pointers_keep_memory_flat(pytestconfig):
    torch, rng = gpu_torch(), np.random.default_rng(0)
    shapes, calls = (256, 100_000) if pytestconfig.getoption("stress") else (4, 1600)
    x, w = (torch.randint(-2, 3, (size, 1024), device="cuda").half() for size in (320, 256))
    exact = {k: (x[:, :k].double() @ w[:, :k].double().T).float() for k in (72, 1024)}
    sizes = [(*map(int, rng.integers(1, 33, 2) * 8), [72, 1024][i % 2]) for i in range(shapes)]
    streams = [torch.cuda.Stream() for _ in range(THREADS)]
    torch.cuda.synchronize()

    def work(thread):
        with torch.cuda.stream(streams[thread]):
            wrong = torch.zeros((), dtype=torch.int64, device="cuda")
            for call in range(calls // THREADS // 2):
                (m, n, k), top = sizes[(call + thread) % shapes], call % 61
                d = fl.matmul(x[top : top + m, :k].clone(), w[:n, :k].T, out_dtype="f32")
                wrong += (d != exact[k][top : top + m, :n]).sum()
            return int(wrong)

    used = []
    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(2):  # The first half fills every cache.
            assert list(pool.map(work, range(THREADS))) == [0] * THREADS
            used.append(np.array([resident_bytes(), torch.cuda.memory_allocated()]))
    host_growth, device_growth = used[1] - used[0]
    assert host_growth < 2**23 and device_growth <= 0


@pytest.mark.gpu
@pytest.mark.parametrize("owner", ["torch", "pool"])
def test_the_next_call_works_after_memory_runs_out(owner, pytestconfig):
    if not pytestconfig.getoption("stress"):
        pytest.skip("it starves whatever else uses the GPU, so it needs --stress")
    torch, rng = gpu_torch(), np.random.default_rng(0)
    tall = random_array(rng, (2**19, 8), np.float16)  # Its product with its transpose takes 512 GiB.
    a, b = (torch.from_numpy(x).cuda() if owner == "torch" else place(x, "cuda") for x in (tall, tall.T))
    with pytest.raises(torch.OutOfMemoryError if owner == "torch" else fl.DeviceError, match="memory"):
        fl.matmul(a, b)
    check_product("cuda", tall[:200], tall[:72].T, np.float16)
