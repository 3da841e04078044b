"""The assignment step of k-means. The distances from each point to each centre are never stored."""

import numpy as np

import falchion as fl


def nearest(accum, squares):
    distances = squares - 2 * accum  # |x - c|² less |x|², which is the same for every centre.
    return fl.argmin(distances, -1), fl.min(distances, -1)


rng = np.random.default_rng(0)
centres = rng.standard_normal((300, 48)).astype(np.float16)
points = (centres[rng.integers(300, size=500)] + rng.standard_normal((500, 48))).astype(np.float16)

squares = np.square(centres, dtype=np.float32).sum(1)
labels, distances = fl.matmul(points, centres.T, epilogue=nearest, args={"squares": squares})
inertia = distances.sum() + np.square(points, dtype=np.float32).sum()

exact = ((points[:, None].astype(np.float64) - centres) ** 2).sum(-1)
np.testing.assert_array_equal(labels, exact.argmin(1))
np.testing.assert_allclose(inertia, exact.min(1).sum(), rtol=1e-5)
print(f"{len(labels)} points in {len(set(labels))} clusters, with an inertia of {inertia:.0f}")
