"""CelebA's published files as one landmark graph per face, with its attributes as labels."""

import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from calkit import collections
from calkit.collections.graphset import GraphSet
from calkit.collections.reading import import_extra, read_columns
from calkit.data.splits import Split
from calkit.errors import CalibrationWarning, InputError

ATTRIBUTES = "list_attr_celeba.txt"
PARTITION = "list_eval_partition.txt"
LANDMARKS_5 = "list_landmarks_align_celeba.txt"
LANDMARKS_68 = "list_landmarks_68.txt"
IMAGES = "img_align_celeba"

Rows = dict[str, NDArray]


def find_published(folder: Path, name: str) -> Path | None:
    """Where the authors' download puts `name`, or beside the other files, as torchvision does."""
    places = (folder / part / name for part in ("", "Anno", "Eval", "Img"))
    return next((path for path in places if path.exists()), None)


def celeba_folder(path: Path) -> Path | None:
    """CelebA's folder, if `path` is that folder or its list_landmarks_68.txt."""
    if path.name == LANDMARKS_68:
        folder = path.absolute().parent
        return folder.parent if folder.name == "Anno" else folder
    return path if find_published(path, ATTRIBUTES) else None


def read_celeba(folder: str | Path, *, fine: bool = False) -> GraphSet:
    """Graphs of the 5 published landmarks or, if `fine`, of those in the user's list_landmarks_68.txt.

    Where that file exists, the resolution that was not chosen is `other_resolution`.
    """
    folder = Path(folder)
    names, attributes = _read_attributes(_require(folder, ATTRIBUTES))
    faces = list(attributes)
    parts = _require_faces(_require(folder, PARTITION), faces, header=0)
    resolutions = {"celeba": _require_faces(_require(folder, LANDMARKS_5), faces, header=2)}
    if fine or find_published(folder, LANDMARKS_68):
        resolutions["celeba-68"] = _read_rows(_require(folder, LANDMARKS_68), header=2)
        faces = _detected(faces, resolutions["celeba-68"])
    labels = np.array([attributes[face] > 0 for face in faces])
    partition = _partition(np.array([parts[face][0] for face in faces]))
    graphs = zip(*_graphs(folder, faces, list(resolutions.values())), strict=True)
    sets = [
        GraphSet.from_graphs(pairs, labels, multilabel=True, class_names=names, name=name)
        for name, pairs in zip(resolutions, graphs, strict=True)
    ]
    own = sets.pop(int(fine))
    return replace(own, partition=partition, other_resolution=sets[0] if sets else None)


def _require(folder: Path, *names: str) -> Path:
    for name in names:
        if path := find_published(folder, name):
            return path
    raise InputError(f"{folder} has no {' or '.join(names)}, neither directly nor in Anno, Eval or Img.")


def _read_rows(path: Path, header: int) -> Rows:
    """Each line's numbers under its file name. A header is a line with the count and one with names."""
    faces = read_columns(path, skiprows=header, usecols=0, dtype=str)[:, 0].tolist()
    numbers = read_columns(path, skiprows=header, converters={0: len}, dtype=np.float32)[:, 1:]
    if header and read_columns(path, max_rows=1, dtype=str).tolist() != [[str(len(faces))]]:
        raise InputError(
            f"{path} must start with its number of faces, then a line of column names. "
            f"It has {len(faces)} lines after those two, which is not what its first line says."
        )
    rows = dict(zip(faces, numbers, strict=True))
    if len(rows) < len(faces) or not numbers.size or not np.isfinite(numbers).all():
        raise InputError(f"{path} must list each face once, followed by finite numbers.")
    return rows


def _read_attributes(path: Path) -> tuple[list[str], Rows]:
    rows = _read_rows(path, header=2)
    names = read_columns(path, skiprows=1, max_rows=1, dtype=str)[0].tolist()
    for face, values in rows.items():
        if len(values) != len(names) or (np.abs(values) != 1).any():
            raise InputError(
                f"{path} must have 1 or -1 for each of {len(names)} attributes, but {face} has not."
            )
    return names, rows


def _require_faces(path: Path, faces: list[str], header: int) -> Rows:
    rows = _read_rows(path, header)
    if missing := next((face for face in faces if face not in rows), None):
        raise InputError(f"{path} has no line for {missing}, which {ATTRIBUTES} lists.")
    return rows


def _detected(faces: list[str], landmarks: Rows) -> list[str]:
    found = [face for face in faces if face in landmarks]
    if not found:
        raise InputError(f"{LANDMARKS_68} has none of the faces of {ATTRIBUTES}, such as {faces[0]}.")
    if missed := len(faces) - len(found):
        message = f"{LANDMARKS_68} lacks {missed} of {len(faces)} faces. Both resolutions leave them out."
        warnings.warn(message, CalibrationWarning, stacklevel=3)
    return found


def _partition(parts: NDArray) -> Split:
    if set(parts.tolist()) != {0, 1, 2}:
        raise InputError(f"{PARTITION} must put faces in each of the parts 0, 1 and 2, and in no other.")
    return Split(*(torch.from_numpy(np.flatnonzero(parts == part)) for part in range(3)))


def _graphs(folder: Path, faces: list[str], resolutions: list[Rows]) -> Iterator[list[tuple]]:
    """Each face's graph at every resolution, so that its image is decoded once."""
    pillow = import_extra("PIL.Image", "images")
    source = _require(folder, IMAGES, f"{IMAGES}.zip")
    if any(len(rows[faces[0]]) % 2 for rows in resolutions):
        raise InputError(f"Landmarks are pairs of x and y, but {faces[0]} has an odd count of numbers.")
    if not source.is_dir() and not zipfile.is_zipfile(source):
        raise InputError(f"{source} is no zip file. It may be an unfinished download.")
    images = source if source.is_dir() else zipfile.Path(source, f"{IMAGES}/")
    for face in faces:
        try:
            with (images / Path(face).name).open("rb") as file:
                pixels = np.asarray(pillow.open(file).convert("RGB"))
        except (OSError, zipfile.BadZipFile) as error:
            raise InputError(f"Cannot read {face} in {source}: {error}") from error
        yield [collections.landmark_graph(pixels, rows[face].reshape(-1, 2)) for rows in resolutions]
