"""Every kind of array goes in, and the same kind comes out."""

import gc
import os
import weakref

import numpy as np
import pytest
from helpers import BF16, E4M3, Interface, Strided, assert_product, gpu_torch, place, random_array, to_numpy

import falchion as fl
from falchion.arrays import DeviceArray, Layout, dlpack, stream_handle
from falchion.core import dtypes

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Or JAX takes most of the GPU.
RNG = np.random.default_rng(0)
A, B = random_array(RNG, (24, 64), np.float16), random_array(RNG, (64, 40), np.float16)
PLACES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def torch(request):
    return gpu_torch() if request.node.get_closest_marker("gpu") else pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


def tensor(torch, values, device="cpu"):
    return (
        torch.from_numpy(values.view(np.uint8)).view(getattr(torch, values.dtype.name)).to(device, copy=True)
    )


def add(accum, c):
    return accum + c


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_host_outputs_with_gaps_keep_their_gaps(device):
    out = Strided("cpu", (24, 40), np.float16, order="column", step=3, flip=[0])
    fl.matmul(place(A, "cpu", flip=[0, 1], pad=5), B, out=out.array, device=device)
    assert_product(out.read(), A, B)


def test_byte_swapped_arrays(device):
    out = np.full((24, 40), np.nan, ">f2")
    fl.matmul(A.astype(">f2"), B, out=out, device=device)
    assert_product(out.astype(np.float16), A, B)


def test_fields_of_packed_records(device):
    record = np.dtype([("tag", np.uint8), ("value", np.float16)])
    a, out = np.zeros(A.shape, record), np.zeros((24, 40), record)
    a["value"], out["tag"] = A, 7
    shifted = np.zeros(B.nbytes + 1, np.uint8)[1:].view(np.float16).reshape(B.shape)
    shifted[...] = B
    fl.matmul(a["value"], shifted, out=out["value"], device=device)
    assert_product(out["value"], A, B)
    assert (out["tag"] == 7).all()


@pytest.mark.parametrize("dtype", [np.float16, BF16, E4M3])
@pytest.mark.parametrize("where", PLACES)
def test_torch_tensors(torch, where, dtype):
    a, w = A.astype(dtype), B.T.astype(dtype, order="C")
    got = fl.matmul(tensor(torch, a, where), tensor(torch, w, where).T, device=where)
    assert type(got) is torch.Tensor and got.device.type == where
    assert_product(to_numpy(got), a, w.T)


def test_host_tensors_receive_their_results(torch, device):
    out = torch.full((40, 30), torch.nan, dtype=torch.float16)
    fl.matmul(tensor(torch, A), B, out=out[:, :24].T, device=device)
    assert_product(to_numpy(out[:, :24].T), A, B)
    assert out[:, 24:].isnan().all()


@pytest.mark.parametrize("where", PLACES)
def test_the_negative_bit(torch, where):
    a, b = A.astype(np.float32), B.astype(np.float32)
    plain, operand = tensor(torch, a, where), tensor(torch, b, where)
    number = torch.complex(plain, plain)
    assert number.conj().imag.is_neg()
    assert_product(to_numpy(fl.matmul(number.imag, operand, device=where)), a, b)
    assert_product(to_numpy(fl.matmul(number.conj().imag, operand, device=where)), -a, b)
    with pytest.raises(fl.ArgumentError, match="out is read-only"):
        fl.matmul(plain, operand, out=number.conj().imag[:, :40], device=where)


@pytest.mark.parametrize("where", PLACES)
def test_gradients_are_neither_recorded_nor_spoiled(torch, where):
    a, weight = tensor(torch, A, where), torch.nn.Parameter(tensor(torch, B, where))
    out = fl.matmul(a, weight, device=where)
    assert type(out) is torch.Tensor and not out.requires_grad
    assert_product(to_numpy(out), A, B)
    loss = (out * weight[:24]).sum()
    fl.matmul(a, weight, out=out, device=where)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(fl.ArgumentError, match="out needs gradients"):
        fl.matmul(a, weight, out=out.requires_grad_(), device=where)
    with torch.inference_mode():
        assert_product(to_numpy(fl.matmul(a, weight, out=torch.empty_like(out), device=where)), A, B)


@pytest.mark.filterwarnings("ignore")
def test_tensors_without_dense_memory_are_refused(torch):
    a, b = torch.ones(4, 4), torch.ones(4, 4)
    fl.matmul(a, b, device="cpu")  # A prepared call of the same shapes must not let them through.
    freed = b.clone()
    freed.untyped_storage().resize_(0)
    for bad in [b.to_sparse(), b.to_sparse_csr(), b.to("meta"), freed, b.to(torch.complex64).conj()]:
        with pytest.raises(fl.Error, match=r"^b\b"):
            fl.matmul(a, bad, device="cpu")


def test_dlpack_on_the_host(device):
    out = np.full((24, 40), np.nan, np.float16)
    fl.matmul(OnlyDLPack(place(A, "cpu", order="column")), OnlyDLPack(B), out=OnlyDLPack(out), device=device)
    assert_product(out, A, B)
    assert_product(fl.matmul(OnlyDLPack(A), B, device=device), A, B)


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="NumPy has no DLPack 1")
def test_the_read_only_flag_of_dlpack():
    out = np.zeros((24, 40), np.float16)
    out.flags.writeable = False
    with pytest.raises(fl.ArgumentError, match="out is read-only"):
        fl.matmul(A, B, out=OnlyDLPack(out), device="cpu")


@pytest.mark.parametrize("dtype", dtypes.DTYPES, ids=repr)
def test_our_capsules_are_torchs_and_hold_their_owner(torch, dtype):
    values = np.arange(6).reshape(2, 3).astype(dtype.numpy)
    taken = torch.from_dlpack(dlpack.make_capsule(values.ctypes.data, Layout.dense(dtype, (2, 3)), values))
    assert taken.dtype == getattr(torch, dtype.numpy.name)
    assert dlpack.read_capsule(taken.__dlpack__())[1][:3] == Layout.dense(dtype, (2, 3))[:3]
    np.testing.assert_array_equal(to_numpy(taken), values)
    owner = weakref.ref(values)
    del values
    assert owner() is not None
    del taken
    gc.collect()
    assert owner() is None


@pytest.mark.parametrize("dtype", [np.float16, BF16, E4M3])
@pytest.mark.parametrize("where", PLACES)
def test_jax_arrays(jax, where, dtype):
    if where == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("needs a CUDA build of JAX")
    a, b, home = A.astype(dtype), B.astype(dtype), jax.devices(where)[0]
    got = fl.matmul(jax.device_put(a, home), jax.device_put(b, home), device=where)
    assert isinstance(got, jax.Array) and got.devices() == {home}
    assert_product(to_numpy(-got), -a, b)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("where", PLACES)
def test_torch_compile_steps_around_a_call(torch, where):
    b = tensor(torch, B, where)

    def layer(x, scale):
        keywords = {"epilogue": lambda accum, s: (accum + 3) * s, "args": {"s": scale}, "device": where}
        return fl.matmul(x * 2, b, **keywords) + 1

    compiled = torch.compile(layer, backend="aot_eager")
    for rows, scale in [(24, 0.5), (24, 2.0), (7, 2.0)]:
        x = tensor(torch, random_array(RNG, (rows, 64), np.float16), where)
        assert torch.equal(compiled(x, scale), layer(x, scale))


def test_what_jax_cannot_do(jax):
    a, b = jax.numpy.asarray(A), jax.numpy.asarray(B)
    with pytest.raises(fl.ArgumentError, match="out is read-only"):
        fl.matmul(a, b, out=jax.numpy.zeros((24, 40), np.float16))
    with jax.enable_x64(True):
        assert fl.matmul(a, b, out_dtype="f64").dtype == np.float64
    with pytest.raises(fl.ArgumentTypeError, match="jax_enable_x64"):
        fl.matmul(a, b, out_dtype="f64")
    with pytest.raises(fl.ArgumentTypeError, match=r"a, of type \w*Tracer.*inside jax.jit"):
        jax.jit(fl.matmul)(a, b)
    assert fl.matmul(a[:0], b).shape == (0, 40)


@pytest.mark.gpu
def test_cupy_arrays(cupy):
    with cupy.cuda.Stream(non_blocking=True):
        got = fl.matmul(cupy.asarray(A)[::-1], cupy.asarray(B.T.copy()).T)
        assert isinstance(got, cupy.ndarray)
        assert_product(got.get(), A[::-1], B)
    a, b, side = cupy.asarray(A), cupy.asarray(B), cupy.cuda.Stream()
    assert_product(fl.matmul(a, b, stream=side).get(stream=side), A, B)
    assert not fl.matmul(cupy.empty((24, 0), "f2"), cupy.empty((0, 40), "f2")).get().any()


@pytest.mark.gpu
def test_a_cupy_stream_made_current_by_use_stays_current(cupy):
    a, b, own, side = cupy.asarray(A), cupy.asarray(B), cupy.cuda.Stream(), cupy.cuda.Stream()
    own.use()
    try:
        for stream in (None, side):
            got = fl.matmul(a, b, stream=stream)
            assert cupy.cuda.get_current_stream() is own
            assert_product(got.get(stream=stream), A, B)
    finally:
        cupy.cuda.Stream.null.use()


def delay(torch, stream):
    """Keeps a torch or CuPy stream busy for about half a second."""
    with torch.cuda.stream(torch.cuda.ExternalStream(stream_handle(stream))):
        torch.cuda._sleep(10**9)


@pytest.mark.gpu
@pytest.mark.parametrize("torch_cycles", [None, 1, 15 * 10**8])
def test_cupy_work_is_ordered_before_and_after_a_call(torch, cupy, torch_cycles):
    """With a torch operand the kernels run on torch's stream, which is ahead of CuPy's, or behind it."""
    values, b, own = cupy.asarray(B), cupy.asarray(0 * B), cupy.cuda.Stream(non_blocking=True)
    a = tensor(torch, A, "cuda") if torch_cycles else cupy.asarray(A)
    out = cupy.asarray(np.zeros((24, 40), np.float16))
    torch.cuda._sleep(1)  # Loading a kernel may wait for the whole GPU.
    torch.cuda.synchronize()
    with own:
        fl.matmul(a, b, out=out)
        torch.cuda.synchronize()
        delay(torch, own)
        b.data.copy_from_device_async(values.data, b.nbytes, own)
        if torch_cycles:
            torch.cuda._sleep(torch_cycles)
        fl.matmul(a, b, out=out)
        assert not own.done
        assert_product(out.get(stream=own), A, B)


@pytest.mark.gpu
def test_jax_work_is_ordered_before_and_after_a_call(torch, jax):
    if jax.default_backend() != "gpu":
        pytest.skip("needs a CUDA build of JAX")
    jnp, side = jax.numpy, torch.cuda.Stream()

    @jax.jit
    def late(x, ballast):
        """`x`, after a long queue of work that XLA cannot drop."""
        ballast = jax.lax.fori_loop(0, 200, lambda _, y: jnp.sin(y + y[::-1]), ballast)
        return jnp.where(jnp.isnan(ballast[0]), 0, x), ballast

    b, ballast = jnp.asarray(B), jnp.ones(2**25, jnp.float32)
    torch.cuda._sleep(1)
    for turn in range(3):  # The first compiles, and so waits. New values make stale memory show.
        a = random_array(RNG, A.shape, np.float16)
        given, _ = late(jnp.asarray(a), ballast)
        if turn == 2:
            delay(torch, side)
        got = fl.matmul(given, b, stream=side)
        assert isinstance(got, jax.Array)
        del given
        assert_product(to_numpy(-got), -a, B)


@pytest.mark.gpu
def test_workspace_from_cupys_pool(torch, cupy):
    pool, sizes = cupy.cuda.MemoryPool(), []

    def allocate(size, stream):
        sizes.append(size)
        with cupy.cuda.Stream.from_external(stream):
            return pool.malloc(size)

    a, b = random_array(RNG, (72, 512), np.float16), random_array(RNG, (512, 136), np.float16)
    keywords = {"config": fl.Config(stream_k=True)}
    fl.set_allocator(allocate)
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            x, w = tensor(torch, a, "cuda"), tensor(torch, b, "cuda")
            assert_product(to_numpy(fl.matmul(x, w, **keywords)), a, b)
        assert sizes == [fl.explain(fl.matmul, x, w, **keywords).program.workspace_bytes]
        assert (pool.used_bytes(), pool.total_bytes() >= sizes[0]) == (0, True)
        assert_product(fl.matmul(cupy.asarray(a), cupy.asarray(b), **keywords).get(), a, b)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            d = fl.matmul(x, w, **keywords)
        x.neg_()
        graph.replay()
        assert_product(to_numpy(d), -a, b)
        assert len(sizes) == 2
    finally:
        fl.set_allocator(None)
        torch.cuda.synchronize()


@pytest.mark.gpu
def test_results_of_unknown_kinds_speak_both_protocols(torch):
    a, b = Interface(place(A, "cuda", order="column")), OnlyDLPack(tensor(torch, B, "cuda"))
    got = fl.matmul(a, b)
    assert isinstance(got, DeviceArray)
    for taken in torch.from_dlpack(got), torch.as_tensor(got, device="cuda"):
        assert_product(to_numpy(taken), A, B)
    assert torch.from_dlpack(fl.matmul(a, b, out_dtype="bf16")).dtype == torch.bfloat16
    assert_product(to_numpy(fl.matmul(got, B.T.copy())), to_numpy(got), B.T)


@pytest.mark.gpu
def test_frameworks_and_host_arrays_can_be_mixed(torch, cupy):
    bias = np.arange(40, dtype=np.float32)
    with torch.cuda.stream(torch.cuda.Stream()):
        a, b = tensor(torch, 0 * A, "cuda"), cupy.asarray(B)
        got = fl.matmul(a, b, epilogue=add, args={"c": bias})
        np.testing.assert_array_equal(to_numpy(got), np.broadcast_to(bias, (24, 40)))
    assert_product(fl.matmul(A, b).get(), A, B)


@pytest.mark.gpu
def test_gpu_arrays_that_cannot_be_used():
    a, out = place(A, "cuda"), Strided("cuda", (24, 40), np.float16).array
    with pytest.raises(fl.ArgumentError, match="device is 'cpu', but a is on cuda:0"):
        fl.matmul(a, B, device="cpu")
    with pytest.raises(fl.ArgumentError, match="out is read-only"):
        fl.matmul(a, B, out=Interface(out, read_only=True))
    a.address += 1
    with pytest.raises(fl.ArgumentError, match="a is a GPU array with misaligned"):
        fl.matmul(Interface(a), B)


def test_streams_of_every_kind():
    from cuda.bindings.driver import CUstream

    protocol = type("Stream", (), {"__cuda_stream__": lambda self: (0, 48)})()
    assert [stream_handle(stream) for stream in (48, CUstream(48), protocol, 0, 1, 2)] == [
        48,
        48,
        48,
        0,
        0,
        2,
    ]
