"""Operands whose rows start on only 4 bytes, which Hopper loads in place if few tiles read them."""

import numpy as np
import pytest
from helpers import BF16, check_product, place, random_array, runnable

import falchion as fl

CONFIGS = {
    "deep": {"tile": (64, 48, 128), "split_k": 3, "swap": True},
    "wide": {"tile": (128, 256, 64), "stream_k": True, "swap": False},
    "shallow": {"tile": (192, 16, 16), "split_k": 1, "swap": False},
}


@pytest.fixture
def hopper(kernel_device):
    runnable(fl.Config(family="sm90"), kernel_device)
    return kernel_device


def on_words(x, order):
    """A layout whose rows are 4 bytes past a multiple of 16. The gaps between them hold NaN."""
    return {"order": order, "pad": (2 - x.shape[-1 if order == "row" else -2]) % 8}


def copied(device, a, b, layouts, **fields):
    operands = [place(x, device, **layout) for x, layout in zip((a, b), layouts, strict=True)]
    config = fl.Config(**{"cluster": (1, 1), "schedule": "cooperative"} | fields)
    return "".join(text[0] for text in fl.explain(fl.matmul, *operands, config=config, device=device).copies)


@pytest.mark.parametrize("orders", [("row", "column"), ("column", "row")], ids=["K-major", "MN-major"])
@pytest.mark.parametrize("name", CONFIGS)
def test_both_operands_in_place(hopper, name, orders):
    rng, fields = np.random.default_rng(0), CONFIGS[name]
    config = fl.Config(cluster=(1, 1), schedule="cooperative", **fields)
    for _ in range(30 if hopper == "cuda" else 2):
        m, n, k = 2 * rng.integers(1, [40, 128, 300]) + 1  # So each row's last word is half outside.
        a, b = random_array(rng, (2, m, k), BF16), random_array(rng, (2, k, n), BF16)
        layouts = list(map(on_words, (a, b), orders))
        assert not copied(hopper, a, b, layouts, **fields)
        check_product(hopper, a, b, np.float32, (*layouts, {}), config=config)


@pytest.mark.parametrize("order", ["row", "column"])
def test_few_tokens_on_unaligned_weights(hopper, order):
    rng = np.random.default_rng(1)
    a, b = random_array(rng, (5, 330), np.float16), random_array(rng, (330, 602), np.float16)
    layouts = {"pad": "aligned"}, {"order": order}
    assert not copied(hopper, a, b, layouts)
    check_product(hopper, a, b, np.float16, (*layouts, {}))
    shares_tokens = {"tile": (64, 16, 128), "cluster": (2, 1), "swap": True}
    assert not copied(hopper, a, b, layouts, **shares_tokens)
    check_product(
        hopper, a, b, np.float16, (*layouts, {}), config=fl.Config(schedule="cooperative", **shares_tokens)
    )


@pytest.mark.parametrize(
    ("m", "layout", "fields"),
    [
        (520, {}, {}),
        (5, {"pad": 1}, {}),
        (5, {"shift": 2}, {}),
        (5, {}, {"cluster": (2, 1), "swap": False}),
        (5, {}, {"schedule": "pingpong"}),
    ],
    ids=["many rows", "odd pitch", "unaligned start", "multicast", "ping-pong"],
)
def test_what_is_still_copied(hopper, m, layout, fields):
    a, b = np.zeros((m, 64), np.float16), np.zeros((64, 602), np.float16)
    assert copied(hopper, a, b, ({}, layout), **fields) == "b"
