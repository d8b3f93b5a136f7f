"""Splits of the labelled items into train, calibration and test."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from calkit.errors import InputError
from calkit.utils.checks import require_disjoint

NODE_CUTS = (0.2, 0.3)
TENTHS = {"train": 2, "calibration": 1, "test": 7}
PAPER_SEED = 3407


class Split(NamedTuple):
    """Three disjoint sets of sorted indices."""

    train: Tensor
    calibration: Tensor
    test: Tensor


def labelled_items(labels: Tensor) -> Tensor:
    """The indices of the items that have at least one label other than -1."""
    return _is_labelled(labels).nonzero().flatten()


def _is_labelled(labels: Tensor) -> Tensor:
    known = torch.as_tensor(labels).cpu() >= 0
    return known if known.ndim == 1 else known.any(dim=1)


def random_split(labels: Tensor, seed: int, cuts: tuple[float, float] = NODE_CUTS) -> Split:
    """Shuffle the labelled items with `default_rng(seed)` and cut at the two fractions."""
    return _cut(_shuffled(labelled_items(labels), seed), cuts)


def paper_split(labels: Tensor) -> Split:
    """The one split that the released GETS code uses for all of its runs."""
    items = labelled_items(labels)
    return _cut(items[np.random.RandomState(PAPER_SEED).permutation(len(items))], NODE_CUTS)


def published_split(labels: Tensor, masks: Mapping[str, Tensor], run: int = 0) -> Split:
    """The labelled nodes of a dataset's own masks. Where it has several splits, the runs take turns."""
    if not masks.keys() >= {"train", "val", "test"}:
        raise InputError("The dataset has no published split (train_masks, val_masks and test_masks).")
    labelled = _is_labelled(labels)
    chosen = (masks[part][run % len(masks[part])] & labelled for part in ("train", "val", "test"))
    parts = {name: mask.nonzero().flatten() for name, mask in zip(Split._fields, chosen, strict=True)}
    return complete_split(labels, parts, seed=0)


def complete_split(labels: Tensor, given: Mapping[str, Tensor], seed: int, draw_train: bool = True) -> Split:
    """Deal the other labelled items out to the parts that are not `given`, in the usual proportions."""
    require_disjoint(**given)
    items = labelled_items(labels)
    rest = items[~torch.isin(items, torch.cat(list(given.values())))]
    missing = [part for part in Split._fields if part not in given and (draw_train or part != "train")]
    ends = np.cumsum([TENTHS[part] for part in missing], dtype=np.int64)
    drawn = _shuffled(rest, seed).tensor_split((ends[:-1] * len(rest) // ends[-1:]).tolist())
    parts = {**given, **dict(zip(missing, drawn, strict=False))}
    _require_filled(parts, len(items))
    return Split(*(parts.get(part, rest[:0]).sort().values for part in Split._fields))


def _shuffled(items: Tensor, seed: int) -> Tensor:
    return items[torch.from_numpy(np.random.default_rng(seed).permutation(len(items)))]


def _cut(shuffled: Tensor, cuts: tuple[float, float]) -> Split:
    parts = shuffled.tensor_split([int(cut * len(shuffled)) for cut in cuts])
    _require_filled(dict(zip(Split._fields, parts, strict=True)), len(shuffled))
    return Split(*(part.sort().values for part in parts))


def _require_filled(parts: Mapping[str, Tensor], labelled: int) -> None:
    for name, part in parts.items():
        if len(part) == 0:
            raise InputError(f"Of the {labelled} labelled items, too few are left for the {name} set.")
