"""`emit.pytorch`: what the module computes, the package around it, and the format inside."""

import importlib.metadata
import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conv_helpers import KINDS, Layer, torch
from helpers import (
    BF16,
    E4M3,
    E5M2,
    assert_close,
    assert_linear,
    assert_product,
    f64,
    gpu_torch,
    random_array,
    sum_error,
    to_numpy,
)
from prologue_helpers import stuck_bits

import falchion as fl
from falchion import epilogue, fusion
from falchion.codegen.headers import PACKAGED

FIXTURES = Path(__file__).parent / "fixtures"
M, N, K = 24, 40, 64
RNG = np.random.default_rng(0)
A, B, C = (random_array(RNG, shape, np.float16) for shape in [(M, K), (K, N), (M, N)])
GEOMETRY = {"stride": (2, 1), "padding": (1, 1), "dilation": (1, 2)}
GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch, tmp_path):
    monkeypatch.setenv("FALCHION_DEVICE", "cpu")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["cpu", GPU])
def put(request, on_the_cpu, monkeypatch):
    """Makes a tensor on the device that the test runs on."""
    monkeypatch.setenv("FALCHION_DEVICE", request.param)
    if request.param == "cuda":
        gpu_torch()
    return lambda values: tensor(values).to(request.param)


def tensor(values):
    bits = torch.from_numpy(values.copy().view(np.uint8))
    return bits.view(getattr(torch, values.dtype.name))


def fake(*shape, element=np.float32):
    return fl.Tensor(element=element, shape=shape)


def exported(plan):
    return fl.emit.pytorch(plan.construct(), "layer", plan.cc, jit=True).run


def test_a_gemm(device, monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", device)
    plan = fl.Gemm(element=torch.float16, layout=fl.LayoutType.RowMajor)
    plan.activation = ("leaky_relu", 0.25)
    operation = plan.construct()
    plan.activation = ("leaky_relu", 0.5)  # Too late to count.
    run = fl.emit.pytorch(operation, name="layer", cc=plan.cc, jit=True).run
    a, b, c = (tensor(x).to("cuda" if device == "cuda" else "cpu") for x in (A, B, C))
    for arguments, scales in [((c,), (1, 0)), ((c, 2.0, -1), (2, -1))]:
        d = run(a, b, *arguments)
        assert (d.dtype, d.device) == (torch.float16, a.device)
        assert_linear(d, A, B, C, *scales, lambda x: np.maximum(x, x / 4))
    assert not os.listdir()


@pytest.mark.parametrize(
    "types",
    [(x, x, x) for x in (np.float16, BF16, np.float32, np.float64)]
    + [(np.int8, np.uint8, np.int32), (E4M3, E5M2, BF16), (np.float16, np.int8, np.float32)],
)
def test_every_type_in_every_operation(types):
    keywords = {f"element_{name}": dtype for name, dtype in zip("ABD", types, strict=True)}
    a, b = random_array(RNG, (M, K), types[0]), random_array(RNG, (K, N), types[1])
    x, w = tensor(a), tensor(b)
    # A 1x1 convolution of each kind is the same GEMM.
    image, same = x.T[None, :, :, None], {"padding": 0}
    results = [
        exported(fl.Gemm(**keywords))(x, w),
        exported(fl.GroupedGemm(**keywords))([x], [w])[0],
        exported(fl.Conv2dFprop(**keywords))(image, w.T[..., None, None], **same)[0, :, :, 0].T,
        exported(fl.Conv2dDgrad(**keywords))((1, N, M, 1), image, w[..., None, None], **same)[0, :, :, 0].T,
        exported(fl.Conv2dWgrad(**keywords))((M, N, 1, 1), x[None, ..., None], w.T[None, ..., None], **same),
    ]
    for got in map(to_numpy, results):
        assert got.dtype == types[2]
        assert_product(got.reshape(M, N), a, b)


def test_axes_of_extent_one_are_kept(put):
    a, b = random_array(RNG, (4, 1, 128), np.int8), random_array(RNG, (4, 128, 1), np.int8)
    d = exported(fl.Gemm(element=torch.int8, element_C=torch.int32, element_D=torch.int32))(put(a), put(b))
    assert d.shape == (4, 1, 1)
    assert_product(to_numpy(d), a, b)


def scaled(accum, scale):
    D = accum * scale
    return D


def test_extra_inputs_are_named_arguments(put):
    plan, scale = fl.Gemm(element=np.float16), 2 ** RNG.integers(-3, 3, (8, 1)).astype(np.float32)
    plan.epilogue_visitor = epilogue.trace(scaled, {"accum": fake(8, N), "scale": scale, "D": fake(8, N)})
    run, a, b = exported(plan), put(A[:8]), put(B)
    d = run(a, b, scale=put(scale))
    assert d.dtype == torch.float32
    assert_close(to_numpy(d), scale * (f64(A[:8]) @ f64(B)), scale * sum_error(A[:8], B))
    for keywords, message in [
        ({}, "scale is missing"),
        ({"scael": 1.0}, r"'scael'; expected .*\['scale'\]"),
        ({"scale": put(scale), "alpha": 2}, "alpha was given, but"),
        ({"scale": put(f64(scale))}, "scale has type float64"),
    ]:
        with pytest.raises(fl.Error, match=message):
            run(a, b, **keywords)


def statistics(accum, alpha, C, shift):
    D = alpha * accum + C + shift
    columns, rows = epilogue.sum(D, dim=[0]), epilogue.max(D, dim=[1])
    return rows, D, columns


@pytest.mark.parametrize("m", [1, 5])
def test_a_visitor_is_exported_for_every_size(m, monkeypatch):
    """With m = 1 the example of `rows` has the shape of a reduction over both axes."""
    plan = fl.Gemm(element=np.float16)
    examples = {"accum": fake(m, 7), "alpha": 0.5, "C": fake(m, 7, element=np.float16), "shift": 0.0}
    examples |= {"D": fake(m, 7), "rows": fake(m, 1), "columns": fake(7)}
    plan.epilogue_visitor = epilogue.trace(statistics, examples)
    run = exported(plan)
    for a in A, np.stack([A, -A]):
        rows, d, columns = map(to_numpy, run(tensor(a), tensor(B), tensor(C), 2, shift=0))
        assert_linear(d, a, B, C, 2, 1)
        np.testing.assert_array_equal(rows, d.max(-1, keepdims=True))
        sums = {"axis": -2, "keepdims": a.ndim == 3}
        assert_close(columns, f64(d).sum(**sums), M * 2.0**-24 * abs(f64(d)).sum(**sums))
    monkeypatch.setattr(fusion, "trace", None)  # A repeated call has no need of it.
    run(tensor(A), tensor(B), tensor(C), 3, shift=1.0)


def test_lists(put):
    shapes = [(M, N, K), (5, 8, 16), (17, 24, 40)]
    a, b, c = zip(*[(A[:m, :k], B[:k, :n], C[:m, :n]) for m, n, k in shapes], strict=True)
    plan = fl.GroupedGemm(element=np.float16)
    plan.activation = "relu"
    run = exported(plan)
    results = run(*([put(x) for x in side] for side in (a, b, c)), 2, -1)
    assert type(results) is list and run([], []) == []
    for got, *arrays in zip(results, a, b, c, strict=True):
        assert_linear(got, *arrays, 2, -1, lambda x: np.maximum(x, 0))


def test_lists_with_a_visitor_and_a_prologue():
    def tail(accum, scale):
        D = accum * scale
        peaks = epilogue.max(D, dim=[1])
        return D, peaks

    plan = fl.GroupedGemm(element=np.float16)
    plan.epilogue_visitor = epilogue.trace(
        tail, {"accum": fake(M, N), "scale": 1.0, "D": fake(M, N), "peaks": fake(M, 1)}
    )
    plan.prologue_A = lambda x, sign: x * sign
    plan.bind(sign=-1)
    a, b, scales = [A, A[:5]], [B, B[:, :9]], [2.0, 0.5]
    own = {
        "D": [np.empty((M, N), "f4"), np.empty((5, 9), "f4")],
        "peaks": [np.empty((m, 1), "f4") for m in (M, 5)],
    }
    assert plan.run(a, b, visitor_args={"scale": scales, **own}).D[1] is own["D"][1]
    run = exported(plan)
    cases = [(own.values(), (-1, -1)), (run(a, b, scale=scales), (-1, -1))]
    for (ds, peaks), signs in [*cases, (run(a, b, scale=scales, sign=[1, -1]), (1, -1))]:
        for i in range(2):
            assert_product(ds[i], a[i] * np.float16(scales[i] * signs[i]), b[i])
            np.testing.assert_array_equal(peaks[i], ds[i].max(1, keepdims=True))


@pytest.mark.parametrize("kind", KINDS)
def test_convolutions(put, kind):
    layer = Layer((2, 9, 11, 64), (32, 3, 3, 64), **GEOMETRY)
    c = random_array(RNG, layer.exact[kind].shape, np.float16)
    plan = fl.Conv2d(kind, element=torch.float16, element_accumulator=torch.float32)
    plan.activation = "relu"
    run, arrays = exported(plan), [put(x).permute(0, 3, 1, 2) for x in (*layer.operands[kind], c)]
    size = [] if kind == "fprop" else [arrays[2].shape]
    d = run(*size, *arrays, *GEOMETRY.values(), 2, 0.5, "parallel", 3)
    assert d.is_contiguous(memory_format=torch.channels_last)
    exact, error = 2 * layer.exact[kind] + 0.5 * f64(c), 2 * layer.error[kind]
    assert_close(to_numpy(d.permute(0, 2, 3, 1)), np.maximum(exact, 0), error + 2.0**-22 * abs(exact))
    with pytest.raises(fl.ArgumentError, match="split_k"):
        run(*size, *arrays, split_k_slices=0)


def test_signatures():
    gemm = "A B C=None alpha=1 beta=0 named"
    fprop = "A B C=None stride=(1, 1) padding=(1, 1) dilation=(1, 1) alpha=1 beta=0 split_k_mode=serial "
    fprop += "split_k_slices=1 named"
    expected = {fl.Gemm: gemm, fl.GroupedGemm: gemm, fl.Conv2dFprop: fprop}
    expected |= {fl.Conv2dDgrad: "input_size " + fprop, fl.Conv2dWgrad: "weight_size " + fprop}
    for make, words in expected.items():
        found = inspect.signature(exported(make(element=np.float16))).parameters.values()
        assert " ".join(p.name if p.default is p.empty else f"{p.name}={p.default}" for p in found) == words


def test_bound_values_are_stored_and_can_be_overridden(put):
    x, w, zeros, ones = (random_array(RNG, s, np.int8) for s in [(2, 16, 5, 7), *[(8, 16, 3, 3)] * 3])
    plan = fl.Conv2dFprop(element=torch.int8, element_C=torch.int32, element_D=torch.int32)
    plan.prologue_B = stuck_bits
    channels_last = put(zeros.transpose(0, 2, 3, 1)).permute(0, 3, 1, 2)
    plan.bind(zeros=channels_last, ones=fl.State(like="B", fill=4), enabled=1)
    fresh = exported(plan)
    plan.run(put(x), put(w))
    plan.bound["ones"].copy_(put(ones))
    used = exported(plan)
    channels_last.zero_()
    for run, keywords, weights in [
        (fresh, {}, w & ~zeros | 4),
        (used, {}, w & ~zeros | ones),
        (used, {"enabled": 0}, w),
        (used, {"zeros": put(ones), "ones": put(zeros)}, w & ~ones | zeros),
        (used, {}, w & ~zeros | ones),
    ]:
        exact = torch.nn.functional.conv2d(tensor(f64(x)), tensor(f64(weights)), padding=1)
        np.testing.assert_array_equal(to_numpy(run(put(x), put(w), **keywords)), exact.numpy())


def test_blocked_scales_unbound_parameters_and_a_users_activation():
    w, scales = RNG.integers(-8, 8, (K, N), np.int8), (2.0 ** RNG.integers(-2, 2, (K // 16, N))).astype("f2")
    plan = fl.Gemm(element_A=np.float16, element_B=np.int8, element_D=np.float32)
    plan.prologue_B = lambda w, scales: w.astype(scales.dtype) * scales
    plan.prologue_A = lambda x, gain, sign=-1: x * gain * sign
    plan.activation = (lambda x, limit: fl.minimum(x, limit), 3)
    plan.bind(scales=fl.blocked(scales[::-1], 16, 0))
    run, b = exported(plan), w * scales[::-1].repeat(16, 0)
    assert_close(run(A, w, gain=2), np.minimum(-2 * f64(A) @ f64(b), 3), 2 * sum_error(A, b))
    with pytest.raises(fl.ArgumentTypeError, match="gain is missing"):
        run(A, w)


def test_options_are_kept():
    plan = fl.Gemm(element=np.float32, layout_B=fl.LayoutType.ColumnMajor, kernel_cc=80)
    plan.opclass, plan.swizzling_functor = "tensor_op", fl.swizzle.IdentitySwizzle4
    tile = plan.tile_descriptions()[-1]
    run = fl.emit.pytorch(plan.construct(tile), "layer", 80, jit=True).run
    a, b = A.astype(np.float32), B.astype(np.float32, order="F")
    assert_product(run(a, b), a, b, "tf32")
    operation = run.__self__._plan.operation
    assert (operation.problem.precision, operation.config.family, operation.config.band) == (
        "tf32",
        "sm80",
        4,
    )
    assert operation.tile_description.threadblock_shape == tile.threadblock_shape
    with pytest.raises(fl.ConfigError, match="sm_70"):
        fl.emit.pytorch(plan.construct(), "layer", 70)
    assert not os.listdir()


def test_the_operation_of_a_run_can_be_exported():
    plan = fl.Gemm(element=np.float16)
    plan.activation = "relu"
    plan.run(A, B)
    run = fl.emit.pytorch(plan.operation, "layer", 90, jit=True).run
    assert_linear(run(A, B), A, B, C, 1, 0, lambda x: np.maximum(x, 0))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torch_compile_steps_around_run():
    run, b = exported(fl.Gemm(element=np.float16)), tensor(B)
    assert_product(to_numpy(torch.compile(lambda x: -run(x * 2, b), backend="eager")(tensor(A))), -2 * A, B)


@pytest.mark.gpu
def test_a_graph_and_a_side_stream(monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", "cuda")
    plan, bias = fl.Gemm(element=gpu_torch().float16), C[0].copy()
    examples = {"accum": fake(M, N), "bias": bias, "D": C}
    plan.epilogue_visitor = epilogue.trace(lambda accum, bias: accum + bias, examples)
    plan.bind(bias=bias)
    run, a, b = exported(plan), tensor(A).cuda(), tensor(B).cuda()
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        run(a, b)
        torch.cuda._sleep(10**9)
        d = run(a, b)
        assert not side.query()
        assert_linear(d, A, B, bias, 1, 1)
    with torch.cuda.graph(graph):
        d = run(a, b)
    a.neg_()
    graph.replay()
    assert_linear(d, -A, B, bias, 1, 1)


def test_the_package_installs_with_pip_and_no_compiler(tmp_path):
    versions = {x.name: x.version for x in importlib.metadata.distributions()}
    if "pip" not in versions or int(versions.get("setuptools", "0").split(".")[0]) < 71:
        pytest.skip("needs pip, and setuptools 71 to build with no index")
    plan = fl.Gemm(element=np.float32)
    plan.prologue_A = lambda x, offset: x + offset
    plan.bind(offset=np.float32([1, 2, 3]))
    assert fl.emit.pytorch(plan.construct(), "my_layer2", 90, sourcedir="out/deep") is None
    environment = os.environ | {"PATH": ""}
    install = [
        "install",
        "-q",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        "site",
        "./out/deep",
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, env=environment)
    environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path / "site"), str(Path(fl.__file__).parents[1])])
    script = "import my_layer2, numpy as np; print(my_layer2.run(np.ones(3, 'f4'), np.float32([1, 10, 100])))"
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout == "432.0\n", done.stderr


def test_only_its_own_files_are_replaced():
    half, single = (fl.Gemm(element=dtype).construct() for dtype in (np.float16, np.float32))
    fl.emit.pytorch(half, "layer", 90)
    fl.emit.pytorch(single, "layer", 90)
    assert sorted(map(str, Path().rglob("*.*"))) == [
        "layer/__init__.py",
        "layer/operation.json",
        "pyproject.toml",
    ]
    assert '"f32"' in Path("layer/operation.json").read_text()
    names = [
        "pyproject.toml",
        "setup.py",
        "layer/__init__.py",
        "layer/operation.json",
        "layer/other.py",
        "layer",
    ]
    for folder, name in enumerate(names):
        theirs = Path(f"case{folder}", name)
        theirs.parent.mkdir(parents=True)
        theirs.write_text("mine")
        with pytest.raises(fl.ArgumentError, match=f"case{folder}"):
            fl.emit.pytorch(half, "layer", 90, True, f"case{folder}")
        assert [x.read_text() for x in Path(f"case{folder}").rglob("*") if x.is_file()] == ["mine"]


@pytest.mark.parametrize("function", [torch.relu, torch.nn.ReLU(), lambda x, scale: torch.relu(x * scale)])
def test_a_prologue_that_uses_pytorch_is_refused_by_name(function):
    plan = fl.Gemm(element=np.float16)
    plan.prologue_B = function
    with pytest.raises(fl.ArgumentTypeError, match="prologue_B gives a traced value to PyTorch's relu"):
        fl.emit.pytorch(plan.construct(), "x", 90)


def test_bad_exports_write_nothing():
    plan = fl.Gemm(element=np.float16)
    operation = plan.construct()
    for name in ["", "../up", "a.b", "a-b", "2d", "x_", "x\n", 'a"]', "é", "class", "json", "torch", None]:
        with pytest.raises(fl.ArgumentError, match="name is"):
            fl.emit.pytorch(operation, name, 90)
    for arguments, message in [((plan, "x", 90), "op is"), ((operation, "x", "90"), "cc is")]:
        with pytest.raises(fl.ArgumentTypeError, match=message):
            fl.emit.pytorch(*arguments)
    plan.prologue_A = lambda x: x / x.shape[-1]
    with pytest.raises(fl.ArgumentError, match="prologue_A reads the shape"):
        fl.emit.pytorch(plan.construct(), "x", 90)
    plan.prologue_A = lambda x, alpha: x * alpha
    with pytest.raises(fl.ArgumentError, match=r"named \['alpha'\] already"):
        fl.emit.pytorch(plan.construct(), "x", 90)
    plan.prologue_A = None
    plan.bind(beta=2.0)
    with pytest.raises(fl.ArgumentError, match=r"named \['beta'\] already"):
        fl.emit.pytorch(plan.construct(), "x", 90)
    assert not os.listdir()


def test_an_edited_header_is_reported(monkeypatch, tmp_path, caplog):
    (tmp_path / "types.cuh").write_text((PACKAGED / "types.cuh").read_text() + "// An edit.")
    monkeypatch.setenv("FALCHION_KERNEL_PATH", str(tmp_path))
    exported(fl.Gemm(element=np.float16))
    assert "types.cuh is not exported" in caplog.text


def test_packages_of_version_1_still_run(monkeypatch):
    """The fixtures are as the first release wrote them. Never write them again."""
    monkeypatch.syspath_prepend(FIXTURES / "export-v1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    import v1_conv
    import v1_gemm

    a, b = RNG.integers(-9, 9, (3, 4)).astype(np.float16), RNG.integers(-9, 9, (4, 2), np.int8)
    scales = np.array([[0.5, 2], [4, 1]]).repeat(2, 0)
    d, sums = v1_gemm.run(a, b, alpha=2, bias=np.float32([1, -1]))
    np.testing.assert_array_equal(d, np.maximum(2 * (f64(a) + 3) @ (b * scales) + [1, -1], 0))
    np.testing.assert_array_equal(sums, d.sum(1, keepdims=True))

    x, w = (RNG.integers(-9, 9, shape).astype(np.float32) for shape in [(1, 2, 3, 4), (5, 1, 1, 4)])
    y = v1_conv.run(x, w, padding=0)
    np.testing.assert_array_equal(y, np.minimum(x @ -w[:, 0, 0].T, 6))


def test_other_versions_and_damage_are_refused():
    content = json.loads((FIXTURES / "export-v1" / "v1_gemm" / "operation.json").read_text())
    damaged = {"version": "version is 2, which needs a newer", "kind": "kind is 2", "bound": "cannot be used"}
    for key, message in damaged.items():
        with pytest.raises(fl.ArgumentError, match=message):
            fl.emit.load(json.dumps(content | {key: 2}))
    with pytest.raises(fl.ArgumentError, match="cannot be used"):
        fl.emit.load("{")
