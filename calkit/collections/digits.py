"""scikit-learn's handwritten digits as point graphs at two resolutions."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from calkit.collections.delaunay import landmark_graph
from calkit.collections.graphset import GraphSet
from calkit.collections.reading import import_extra

SIDE = 24
COARSE_POINTS, FINE_POINTS = 16, 48


def load_digits(*, fine: bool = False) -> GraphSet:
    """1,797 digits with 16 landmarks on the ink (48 if `fine`); the other count is `other_resolution`."""
    digits = import_extra("sklearn.datasets", "images").load_digits()
    small = torch.from_numpy(digits.images / 16)[:, None]
    images = torch.nn.functional.interpolate(small, size=SIDE, mode="bilinear")[:, 0].numpy()
    landmarks = _spread_over_ink(images, FINE_POINTS)
    coarse_set, fine_set = (
        GraphSet.from_graphs(
            (
                landmark_graph(*pair, positions=True)
                for pair in zip(images, landmarks[:, :count], strict=True)
            ),
            digits.target,
            name=name,
        )
        for name, count in (("digits", COARSE_POINTS), ("digits-fine", FINE_POINTS))
    )
    own, other = (fine_set, coarse_set) if fine else (coarse_set, fine_set)
    return replace(own, other_resolution=other)


def _spread_over_ink(images: NDArray, count: int) -> NDArray:
    """[images, count, 2] pixels (x, y): the darkest one, then always the ink farthest from those chosen."""
    ink = images.reshape(len(images), -1)
    rows, columns = np.divmod(np.arange(SIDE * SIDE), SIDE)
    squared_distances = ((rows - rows[:, None]) ** 2 + (columns - columns[:, None]) ** 2).astype(np.int16)
    nearest = np.where(ink >= ink.max(axis=1, keepdims=True) / 2, np.int16(2 * SIDE**2), np.int16(-1))
    chosen = [ink.argmax(axis=1)]
    for _ in range(count - 1):
        np.minimum(nearest, squared_distances[chosen[-1]], out=nearest)
        chosen.append(nearest.argmax(axis=1))
    pixels = np.stack(chosen, axis=1)
    return np.stack([columns[pixels], rows[pixels]], axis=-1)
