"""`fl.shifted_logsumexp`, against `logsumexp(x - max(x))` in PyTorch's f64."""

import numpy as np
import pytest
import torch

import falchion as fl


def reference(x, axis):
    x = torch.from_numpy(x).double()
    return (x - x.amax(axis, True)).logsumexp(axis).numpy()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ties_of_any_size_infinities_and_nan(device, dtype):
    rng = np.random.default_rng(0)
    x = (rng.integers(-2, 3, (3, 20, 150)) * 10.0 ** rng.integers(-1, 38, (3, 20, 1))).astype(dtype)
    x[0, 0], x[0, 1, 70], x[0, 2, 149], x[0, 3, :100] = -np.inf, np.inf, np.nan, -np.inf
    axes = [-1, -2, 0, (1, 2)]

    def epilogue(z, x):
        in_the_epilogue = fl.shifted_logsumexp(x, -1) * 1
        return *[fl.shifted_logsumexp(x, axis) for axis in axes], in_the_epilogue

    got = fl.matmul(x[..., :0], x[0, :0], epilogue=epilogue, args={"x": x}, device=device)
    for one, eager, axis in zip(got, epilogue(None, x), [*axes, -1], strict=True):
        np.testing.assert_allclose([one, eager], [reference(x, axis)] * 2, 8 * np.finfo(dtype).eps, 1e-30)


def test_one_element_is_its_own_maximum_and_none_is_refused():
    a, b = np.arange(6, dtype=np.float32).reshape(3, 2), np.ones((2, 1), np.float32)
    np.testing.assert_array_equal(fl.matmul(a, b, epilogue=lambda z: fl.shifted_logsumexp(z, -1)), [0] * 3)
    with pytest.raises(fl.ArgumentError, match="shifted_logsumexp is taken over an empty axis"):
        fl.matmul(a, b[:, :0], epilogue=lambda z: fl.shifted_logsumexp(z, -1))


def test_halves_are_taken_apart():
    a, b = np.random.default_rng(0).standard_normal((2, 600, 8), np.float32)
    got = fl.matmul(a[:5], b.T, epilogue=lambda z: fl.shifted_logsumexp(fl.split(z, 2, -1)[1], -1))
    np.testing.assert_allclose(got, reference(a[:5] @ b[300:].T, -1), atol=1e-5)
    with pytest.raises(fl.ArgumentError, match="both halves"):
        fl.matmul(a, b.T, epilogue=lambda z: (fl.split(z, 2, -1)[0], fl.shifted_logsumexp(z, -1)))


def test_only_a_gradient_through_it_is_refused():
    a, b = torch.randn(5, 8, requires_grad=True), torch.randn(8, 300)
    z, rest = fl.torch.matmul(a, b, epilogue=lambda z: (z, fl.shifted_logsumexp(z, -1)))
    torch.testing.assert_close(torch.autograd.grad(z.sum(), a, retain_graph=True)[0], b.sum(1).expand(5, 8))
    with pytest.raises(fl.ArgumentError, match=r"fl\.shifted_logsumexp, which has no derivative"):
        rest.sum().backward()
