"""A graph from an image and its landmarks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import Delaunay, QhullError

from calkit.errors import InputError
from calkit.utils.checks import as_tensor


def landmark_graph(image: Any, landmarks: Any, *, positions: bool = False) -> tuple[NDArray, NDArray]:
    """The edges [2, E], in both directions, and the features [P, F] of the landmarks' triangulation.

    `image` is [height, width] or [height, width, channels]; uint8 values are scaled to [0, 1].
    `landmarks` is [P, 2]: x (column) and y (row) in pixels. A node's feature is the mean over the
    colours of the nearest pixel, followed with `positions` by 15 cosines of its place in the image.
    """
    pixels = as_tensor(image, "image").cpu().numpy()
    points = as_tensor(landmarks, "landmarks").cpu().numpy().astype(float)
    if pixels.ndim not in (2, 3) or not pixels.size or np.atleast_3d(pixels).shape[2] not in (1, 3, 4):
        raise InputError(f"image must be [height, width] or [height, width, 3], not {list(pixels.shape)}.")
    if points.ndim != 2 or points.shape[1] != 2 or not len(points) or not np.isfinite(points).all():
        raise InputError(f"landmarks must be finite (x, y) rows, but it has the shape {list(points.shape)}.")
    size = np.array(pixels.shape[1::-1])
    # Detectors place the outline of a cropped face a little outside the image.
    x, y = points.round().clip(0, size - 1).astype(int).T
    grey = np.atleast_3d(pixels)[y, x, :3].mean(axis=1, keepdims=True) / (
        255 if pixels.dtype == np.uint8 else 1
    )
    features = np.hstack([grey, _position_code(points / size)]) if positions else grey
    return _both_ways(_triangle_sides(points), len(points)), features.astype(np.float32)


def _position_code(places: NDArray) -> NDArray:
    """cos(pi a x) cos(pi b y) for a, b < 4. A GCN averages neighbours, which would blur plain x and y."""
    waves = np.cos(np.pi * places[:, :, None] * np.arange(4))
    return (waves[:, 0, :, None] * waves[:, 1, None]).reshape(len(places), -1)[:, 1:]


def _triangle_sides(points: NDArray) -> NDArray:
    try:
        mesh = Delaunay(points)
    except QhullError:
        # Points on one line have no triangles; their Delaunay graph is the path along the line.
        order = np.argsort(points[:, np.ptp(points, axis=0).argmax()], kind="stable")
        return np.stack([order[:-1], order[1:]])
    sides = np.stack([mesh.simplices.ravel(), mesh.simplices[:, [1, 2, 0]].ravel()])
    # Qhull leaves a repeated point out of every triangle: tie it to its twin.
    return np.hstack([sides, mesh.coplanar[:, [0, 2]].T])


def _both_ways(edges: NDArray, nodes: int) -> NDArray:
    keys = np.unique(np.ravel_multi_index(tuple(np.hstack([edges, edges[::-1]])), (nodes, nodes)))
    return np.stack(np.divmod(keys, nodes)).astype(np.int32)
