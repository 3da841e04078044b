"""The convolution plans."""

import numpy as np
import pytest
from conv_helpers import KINDS, Layer, torch
from helpers import assert_close

import falchion as fl

GEOMETRY = {"stride": (2, 1), "padding": (1, 1), "dilation": (1, 2)}
NAMED = {
    "fprop": (fl.Conv2dFprop, "input", "weight", "output"),
    "dgrad": (fl.Conv2dDgrad, "grad_output", "weight", "grad_input"),
    "wgrad": (fl.Conv2dWgrad, "grad_output", "input", "grad_weight"),
}


@pytest.fixture
def layer():
    return Layer((2, 9, 11, 64), (32, 3, 3, 64), **GEOMETRY)


@pytest.mark.parametrize("kind", KINDS)
def test_the_activation_follows_the_whole_sum(device, monkeypatch, layer, kind):
    monkeypatch.setenv("FALCHION_DEVICE", device)
    c = layer.rng.standard_normal(layer.exact[kind].shape).astype(np.float16)
    plan = fl.Conv2d(kind, element=np.float16)
    plan.activation = "relu"
    plan.tile_description = {"threadblock_shape": [64, 64, 32]}
    for split_k in (("serial", 1), ("serial", 2), ("parallel", 3)):
        d = np.full_like(c, np.nan)
        plan.run(*layer.operands[kind], c, d, *GEOMETRY.values(), 2, 0.5, split_k)
        assert_close(d, np.maximum(2 * layer.exact[kind] + 0.5 * c, 0), 2 * layer.error[kind] + 1e-5)
        assert (plan.operation.config.split_k, plan.operation.config.tile) == (split_k[1], (64, 64, 32))


@pytest.mark.parametrize("kind", KINDS)
def test_subclasses_take_their_own_names_and_torch_shapes(monkeypatch, layer, kind):
    monkeypatch.setenv("FALCHION_DEVICE", "cpu")
    plan_type, *names = NAMED[kind]
    d = np.full(layer.exact[kind].shape, np.nan, np.float32)
    arrays = [torch.from_numpy(array).permute(0, 3, 1, 2) for array in (*layer.operands[kind], d)]
    plan = plan_type(element=torch.float16, **{f"element_{names[2]}": torch.float32})
    plan.run(**dict(zip(names, arrays, strict=True)), **GEOMETRY)
    assert_close(d, layer.exact[kind], layer.error[kind])
    assert plan.conv_kind.name.lower() == kind


@pytest.mark.parametrize("kind", KINDS)
def test_options(monkeypatch, kind):
    monkeypatch.setenv("FALCHION_DEVICE", "cpu")
    plan = fl.op.Conv2d(kind, element=fl.DataType.f16)
    plan.swizzling_stride = 4
    operation = plan.construct(plan.tile_descriptions()[1], iterator_algorithm="few_channels")
    assert (operation.arch, operation.config.band, plan.iterator_algorithm.name) == (90, 4, "FewChannels")
    assert "TmaPatchLoader" in operation.rt_module.emit() and "sm90" in operation.procedural_name()
    assert "AsyncPatchLoader" in fl.Conv2d(kind, element=np.float16, cc=80).construct().rt_module.emit()


@pytest.mark.parametrize("kind", KINDS)
def test_a_visitor(monkeypatch, layer, kind):
    def tail(accum, bias, gain):
        D = fl.epilogue.relu(accum + bias) * gain
        peaks = fl.epilogue.max(D, dim=[0, 1, 2])
        return D, peaks

    monkeypatch.setenv("FALCHION_DEVICE", "cpu")
    exact = layer.exact[kind]
    bias, d = layer.rng.standard_normal(exact.shape[3]).astype(np.float32), np.full(exact.shape, np.nan, "f4")
    args = {"bias": bias, "D": d, "peaks": np.full_like(bias, np.nan)}
    plan = fl.Conv2d(kind, element=np.float16)
    plan.epilogue_visitor = fl.epilogue.trace(tail, {"accum": d, "gain": 1.0, **args})
    plan.bind(gain=2.0)
    plan.tile_description = {"threadblock_shape": [64, 64, 32]}
    plan.run(*layer.operands[kind], **GEOMETRY, visitor_args=args)
    assert_close(d, 2 * np.maximum(exact + bias, 0), 2 * layer.error[kind] + 2.0**-22 * abs(exact + bias))
    np.testing.assert_array_equal(args["peaks"], d.max((0, 1, 2)))


def test_output_size():
    assert fl.Conv2d.output_size((2, 9, 11, 8), (5, 3, 3, 8), (1, 1), (2, 1), (1, 2)) == (2, 5, 9, 5)


def test_refusals(monkeypatch, layer):
    monkeypatch.setenv("FALCHION_DEVICE", "cpu")
    plan = fl.Conv2dFprop(element=np.float16)
    for split_k in (
        ("serial", 0),
        ("parallel", -1),
        ("other", 2),
        (np.ones(2), 2),
        (np.array(["serial"]), 2),
        2,
    ):
        with pytest.raises(fl.ArgumentError, match="split_k"):
            plan.run(*layer.operands["fprop"], split_k=split_k)
    with pytest.raises(fl.ArgumentError, match="D is missing"):
        fl.Conv2dDgrad(element=np.float16).run(*layer.operands["dgrad"])
    with pytest.raises(fl.ArgumentError, match="iterator_algorithm"):
        plan.iterator_algorithm = "fastest"
    with pytest.raises(fl.ArgumentError, match="kind"):
        fl.Conv2d("forward", element=np.float16)
    accum = fl.Tensor(element=np.float32, shape=(4, 4))

    def doubled(accum):
        D = 2 * accum
        return D

    with pytest.raises(fl.ArgumentError, match="expected the four axes"):
        plan.epilogue_visitor = fl.epilogue.trace(doubled, {"accum": accum, "D": accum})
