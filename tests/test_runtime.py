"""Where and when calls run: imports, prepared calls, threads, streams, graphs and forks."""

import gc
import os
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import (
    Interface,
    Strided,
    assert_product,
    check_product,
    gpu_torch,
    place,
    random_array,
    to_numpy,
)

import falchion as fl
from falchion import fusion, ops
from falchion.codegen.headers import PACKAGED
from falchion.devices.cuda import capture
from falchion.devices.cuda.context import get_context
from falchion.devices.cuda.driver import check
from falchion.ops import dispatch

RNG = np.random.default_rng(0)
A, B = random_array(RNG, (72, 512), np.float16), random_array(RNG, (512, 136), np.float16)
WHOLE = fl.Config(tile=(64, 64, 64), cluster=(1, 1), split_k=1, stream_k=False, swap=False)
SPLIT = fl.Config(stream_k=True)  # It takes a workspace, which split-K may not.
SLOW_CYCLES = 2 * 10**9


def python(script, cwd=None, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "FALCHION_DEVICE"} | variables
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment, timeout=120)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def torch():
    return gpu_torch()


def on_gpu(torch, *arrays, device="cuda"):
    return [torch.from_numpy(array).to(device) for array in arrays]


def test_import_does_nothing(tmp_path):
    script = """
        import sys, threading, falchion
        print(*{"torch", "cupy", "jax", "rich", "cuda.bindings"} & set(sys.modules), threading.active_count())
    """
    done = python(script, tmp_path, FALCHION_CACHE_DIR=str(tmp_path / "cache"))
    assert (done.stdout, done.stderr, list(tmp_path.iterdir())) == ("1\n", "", [])


def test_a_system_without_fork():
    script = """
        import os
        import concurrent.futures.thread, logging, random  # These ask for it only where it exists.
        del os.register_at_fork, os.fork
        import numpy as np, falchion as fl, falchion.devices.emulator
        print(fl.matmul(np.ones(3), np.ones(3), device="cpu"))
    """
    assert python(script).stdout == "3.0\n"


def test_every_epilogue_function_is_exported():
    assert set(fusion.functions.__all__) <= set(fl.__all__) <= set(vars(fl))


def test_without_a_gpu_host_arrays_run_on_the_cpu_after_one_warning():
    script = """
        import numpy as np, falchion as fl
        print(fl.matmul(np.ones(3), np.ones(3)), fl.matmul(np.ones(4), np.ones(4)))
        try:
            fl.matmul(np.ones(3), np.ones(3), device="cuda")
        except fl.DeviceError as error:
            print(error)
    """
    done = python(script, CUDA_VISIBLE_DEVICES="")
    results, reason = done.stdout.split("\n", 1)
    assert results == "3.0 4.0" and "Fix:" in reason
    assert done.stderr.count("running on the CPU") == 1 and reason in done.stderr


def test_the_device_variable_is_read_on_every_call(monkeypatch):
    for name, launches in [("cpu", 0), ("emulator", 1), ("cpu", 0)]:
        monkeypatch.setenv("FALCHION_DEVICE", name)
        before = fl.stats().launches
        fl.matmul(A, B, config=WHOLE)
        assert fl.stats().launches - before == launches
    monkeypatch.setenv("FALCHION_DEVICE", "abacus")
    with pytest.raises(fl.ArgumentError, match="FALCHION_DEVICE is 'abacus'"):
        fl.matmul(A, B)
    assert_product(fl.matmul(A, B, device="cpu"), A, B)


def test_a_prepared_call_follows_addresses_and_alignment(device):
    for shift in [0, 8, 1, 0]:
        a = random_array(RNG, A.shape, A.dtype)
        check_product(device, a, B, np.float16, [{"shift": shift}] * 3, config=WHOLE)


def test_new_sizes_and_values_compile_nothing(kernel_device):
    config = fl.explain(fl.matmul, A, B, config=WHOLE, device=kernel_device).config

    def run(m, alpha):
        keywords = {"epilogue": lambda accum, alpha: alpha * accum, "args": {"alpha": alpha}}
        assert_product(fl.matmul(A[:m], B, config=config, device=kernel_device, **keywords), A[:m] * alpha, B)

    run(72, 1.0)
    before = fl.stats().compiles
    for m, alpha in [(72, 2.0), (65, 4.0), (3, -1.0)]:
        run(m, alpha)
    assert fl.stats().compiles == before


def test_an_epilogue_without_a_fingerprint_is_traced_again_but_prepared_once():
    settings = {"scale": 1.0}

    def scaled(accum):
        return settings["scale"] * accum

    assert fusion.fingerprint(scaled) is None
    fl.reload()
    for settings["scale"] in [1.0, 2.0, 1.0, 2.0]:
        assert_product(fl.matmul(A, B, epilogue=scaled, device="cpu"), A * settings["scale"], B)
    assert len(dispatch._calls) == 2


def test_prepared_calls_are_bounded(monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_PREPARED_CALLS", 3)
    fl.reload()
    for m in [1, 2, 3, 4, 5, 1]:
        assert_product(fl.matmul(A[:m], B, device="cpu"), A[:m], B)
    assert len(dispatch._calls) == 3


def test_prepared_lists_are_bounded_by_their_length(monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_PREPARED_ARRAYS", 500, raising=False)
    fl.reload()

    def run(m, count):
        assert_product(fl.grouped_matmul([A[:m]] * count, [B] * count, device="cpu")[-1], A[:m], B)

    for m in range(1, 13):
        run(m, 32)
    assert len(dispatch._calls) == 5
    # Lists beyond the bound by themselves are still prepared only once.
    run(1, 200), run(2, 200)
    kept = list(dispatch._calls.values())
    run(1, 200), run(2, 200)
    assert list(dispatch._calls.values()) == kept


def test_reload_makes_an_edited_header_count(kernel_device, tmp_path, monkeypatch):
    fl.matmul(A, B, config=WHOLE, device=kernel_device)
    (tmp_path / "convert.cuh").write_text("#error edited\n" + (PACKAGED / "convert.cuh").read_text())
    monkeypatch.setenv("FALCHION_KERNEL_PATH", str(tmp_path))
    fl.reload()
    with pytest.raises(fl.CompileError, match="edited"):
        fl.matmul(A, B, config=WHOLE, device=kernel_device)


def test_threads_share_a_prepared_call(device):
    def work(seed):
        a = random_array(np.random.default_rng(seed), (24, 512), np.float16)
        check_product(device, a, B, np.float16, config=SPLIT)

    fl.reload()
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(32)))


@pytest.mark.gpu
def test_torch_tensors_from_threads_with_streams_of_their_own(torch):
    (b,) = on_gpu(torch, B)

    def work(seed):
        a = random_array(np.random.default_rng(seed), A.shape, np.float16)
        with torch.cuda.stream(torch.cuda.Stream()):
            assert_product(to_numpy(fl.matmul(*on_gpu(torch, a), b, config=SPLIT)), a, B)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(64)))


@pytest.mark.gpu
@pytest.mark.parametrize("explicit", [False, True])
def test_a_side_stream_is_ordered_and_not_waited_for(torch, explicit):
    values, b = on_gpu(torch, A, B)
    a, side = torch.zeros_like(values), torch.cuda.Stream()
    fl.matmul(a, b, config=SPLIT, stream=side)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLOW_CYCLES)
        a.copy_(values)
    with torch.cuda.stream(None if explicit else side):
        keywords = {"config": SPLIT, "stream": side if explicit else None}
        got, handle = fl.matmul(a, b, **keywords), ops.stream_of(fl.matmul, a, b, **keywords)
    assert not side.query()
    assert handle == side.cuda_stream
    side.synchronize()
    assert_product(to_numpy(got), A, B)


@pytest.mark.gpu
@pytest.mark.parametrize("explicit", [False, True])
def test_arrays_may_be_freed_as_soon_as_the_call_returns(torch, explicit):
    side = torch.cuda.Stream()
    with torch.cuda.stream(None if explicit else side):
        a, b = on_gpu(torch, A, B)
        fl.matmul(a, b, config=SPLIT, stream=side)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(SLOW_CYCLES)
        got = fl.matmul(a, b, config=SPLIT, stream=side if explicit else None)
        del a, b
        spoilers = [torch.full(x.shape, torch.nan, dtype=torch.half, device="cuda") for x in [A, B] * 8]
    torch.cuda.synchronize()
    assert all(x.isnan().all() for x in spoilers)
    assert_product(to_numpy(got), A, B)


@pytest.mark.gpu
@pytest.mark.parametrize("side", [64, 1024])
@pytest.mark.parametrize(
    "fields", [{}, {"split_k": 4}, {"stream_k": True}, {"cluster": (2, 1)}, {"family": "sm80"}], ids=str
)
def test_each_of_a_chain_of_calls_reads_what_the_one_before_wrote(torch, side, fields):
    """In a graph, each kernel starts, and prefetches, before its operand has been written."""
    rng, config = np.random.default_rng(side), fl.Config(**fields)
    expected, order = random_array(rng, (200, side), np.float16), rng.permutation(side)
    x, y, shuffle = on_gpu(torch, expected, expected * np.nan, np.eye(side, dtype=np.float16)[:, order])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for _ in range(100):
            fl.matmul(x, shuffle, out=y, config=config)
            x, y = y, x
            expected = expected[:, order]
    graph.replay()
    np.testing.assert_array_equal(to_numpy(x), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("field", ["split_k=1", "split_k=4", "stream_k=True"])
def test_a_first_call_inside_graph_capture(field):
    gpu_torch()
    python(f"""
        import torch, falchion as fl
        a, b = (torch.zeros(shape, device="cuda").half() for shape in [(72, 512), (512, 136)])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            d = fl.matmul(a, b, out_dtype="f32", config=fl.Config({field}))
        fl.reload()
        for _ in range(3):
            a.random_(-9, 9), b.random_(-9, 9)
            graph.replay()
            assert torch.equal(d.double(), a.double() @ b.double())
    """)


@pytest.mark.gpu
def test_our_own_memory_inside_graph_capture(torch):
    a, b, out = Strided("cuda", A.shape, A.dtype, A), place(B, "cuda"), Strided("cuda", (72, 136), A.dtype)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        keywords = {"config": SPLIT, "stream": torch.cuda.current_stream()}
        fl.matmul(a.array, b, out=out.array, **keywords)
        allocated = fl.matmul(a.array, b, **keywords)
        with pytest.raises(fl.ArgumentError, match="host array"):
            fl.matmul(A, b, **keywords)
    for _ in range(3):
        a.view[...] = random_array(RNG, A.shape, A.dtype)
        a.buffer.expose(a.view)
        graph.replay()
        torch.cuda.synchronize()
        assert_product(out.read(), a.view, B)
        assert_product(to_numpy(allocated), a.view, B)


@pytest.mark.gpu
@pytest.mark.parametrize("blocking", [False, True])
def test_nested_calls_on_foreign_arrays_inside_graph_capture(blocking):
    """Small integers and a permutation, so that every result is exact."""
    context, order = get_context(0), RNG.permutation(128)
    cuda, x = context.cuda, Strided("cuda", (72, 128), np.float16, 0)
    shuffle, out = place(np.eye(128, dtype=np.float16)[:, order], "cuda"), Strided("cuda", (72, 128), A.dtype)
    made_before = fl.matmul(shuffle, shuffle)
    context.enter()
    context._waiter.submit(gc.collect).result()  # A Buffer's free would ruin a blocking capture.
    stream, other = (int(check(cuda.cuStreamCreate(int(not blocking)), "testing")) for _ in range(2))
    check(cuda.cuStreamBeginCapture(stream, cuda.CUstreamCaptureMode(0)), "testing")
    try:
        inner = fl.matmul(Interface(x.array, other), Interface(shuffle), stream=stream)
        fl.matmul(inner, made_before, out=Interface(out.array), stream=stream, config=SPLIT)
        del inner
    finally:
        ended = cuda.cuStreamEndCapture(stream)
    graph = check(ended, "testing")
    runnable = check(cuda.cuGraphInstantiate(graph, 0), "testing")
    check(cuda.cuGraphDestroy(graph), "testing")
    for _ in range(3):
        x.view[...] = RNG.integers(-9, 9, x.view.shape)
        x.buffer.expose(x.view)
        bystanders = [Strided("cuda", (72, 128), np.float16, 7) for _ in range(8)]
        check(cuda.cuGraphLaunch(runnable, stream), "testing")
        context.synchronize(stream)
        np.testing.assert_array_equal(out.read(), x.view[:, order][:, order][:, order])
        assert all((bystander.read() == 7).all() for bystander in bystanders)
    owners = len(capture._held)
    check(cuda.cuGraphExecDestroy(runnable), "testing")
    check(cuda.cuCtxSynchronize(), "testing")
    deadline = time.monotonic() + 60
    while len(capture._held) >= owners:
        assert time.monotonic() < deadline, "the graph's memory was never released"
        time.sleep(0.01)


@pytest.mark.gpu
def test_nested_calls_on_cupy_arrays_inside_graph_capture():
    cupy = pytest.importorskip("cupy")
    order, values = RNG.permutation(128), RNG.integers(-9, 9, (72, 128)).astype(np.float16)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, shuffle = cupy.asarray(values), cupy.asarray(np.eye(128, dtype=np.float16)[:, order])
        fl.matmul(fl.matmul(x, shuffle), shuffle)  # Fills CuPy's pool.
        stream.begin_capture()
        try:
            got = fl.matmul(fl.matmul(x, shuffle), shuffle)
        finally:
            graph = stream.end_capture()
        bystanders = [cupy.asarray(np.full_like(values, 7)) for _ in range(8)]
        graph.launch(stream)
        np.testing.assert_array_equal(got.get(), values[:, order][:, order])
        assert all((bystander.get() == 7).all() for bystander in bystanders)


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [False, True])
def test_calls_in_a_green_context_are_ordered_with_its_work(torch, warm):
    if not getattr(getattr(torch.cuda, "green_contexts", None), "SUPPORTED", False):
        pytest.skip("needs a PyTorch with green contexts")
    python(f"""
        import numpy as np, torch, falchion as fl
        a, b = (torch.ones(shape, device="cuda").half() for shape in [(2048, 256), (256, 2048)])
        calls = [
            lambda: fl.matmul(a, b),
            lambda: fl.matmul(a, b, config=fl.Config(stream_k=True)),
            lambda: fl.matmul(a[:64], b[:, :64], config=fl.Config(split_k=4)),
            lambda: fl.matmul(a, np.ones((256, 64), np.float16)),
            lambda: fl.grouped_matmul([a, a], [b, b])[1],
            lambda: fl.conv2d(a.view(2, 32, 32, 256), b.view(2048, 1, 1, 256), layout="NHWC"),
        ]
        if torch.cuda.get_device_capability() == (9, 0):
            calls.append(lambda: fl.matmul(a, b, config=fl.Config(cluster=(2, 1))))
        for call in calls * {warm}:
            call()
        torch.cuda.synchronize()
        green = torch.cuda.green_contexts.GreenContext.create(num_sms=32, device_id=0)
        green.set_context()
        for i, call in enumerate(calls * 3):
            torch.cuda._sleep(10**8)
            a.fill_(i)
            assert (call() == 256 * i).all(), i
        green.pop_context()
        assert (calls[0]() == 256 * i).all()
    """)


@pytest.mark.gpu
def test_arrays_on_a_gpu_that_is_not_current(torch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    a, b = on_gpu(torch, A, B, device="cuda:1")
    with torch.cuda.device(0):
        got = fl.matmul(a, b, config=SPLIT)
        assert (got.device.index, torch.cuda.current_device()) == (1, 0)
    assert_product(to_numpy(got), A, B)
    with pytest.raises(fl.ArgumentError, match="a is on cuda:1 and b is on cuda:0"):
        fl.matmul(a, b.to("cuda:0"))


@pytest.mark.gpu
def test_a_fork_before_the_first_call_works_and_one_after_it_advises_spawn():
    done = python("""
        import os, numpy as np, falchion as fl

        def in_child():
            if not os.fork():
                try:
                    print(fl.matmul(np.ones(3), np.ones(3), device="cuda"), flush=True)
                except fl.DeviceError as error:
                    print(error, flush=True)
                os._exit(0)
            os.wait()

        in_child()
        fl.matmul(np.ones(3), np.ones(3), device="cuda")
        in_child()
    """)
    assert done.stdout.startswith("3.0\n") and "spawn" in done.stdout
