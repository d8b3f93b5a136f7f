"""Distribution shifts: one run's split, and the shifted test sets that are scored beside its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from calkit.collections.graphset import GraphSet
from calkit.data.dataset import Dataset
from calkit.data.links import Links
from calkit.data.splits import Split, labelled_items
from calkit.errors import InputError, suggest
from calkit.registry.options import options_of, parse_spec, validated
from calkit.shifts.perturb import remove_edges, swap_features

Data = Dataset | Links | GraphSet
Shifted = dict[str, tuple[Data, Tensor]]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]

DOMAIN_CUTS = (0.6, 0.8)
DAMAGES = {"edges": remove_edges, "noise": swap_features}
DOMAINS = ("size", "degree")
SHIFT_OPTIONS = {"resolution": ()} | dict.fromkeys(DOMAINS, ("test",)) | dict.fromkeys(DAMAGES, ("strength",))


@dataclass
class Shift:
    """`test` is the end of the range that a domain shift holds out; `strength` is for the damages."""

    name: str
    test: Literal["low", "high"] = "low"
    strength: Annotated[tuple[Share, ...], msgspec.Meta(min_length=1)] = (0.1, 0.3, 0.5)


class Trial(NamedTuple):
    """`shifted` maps a test set's name to the data that the classifier is applied to, and its test items."""

    split: Split
    shifted: Shifted


def parse_shift(spec: str) -> Shift:
    """The shift that a spec such as "edges:strength=0.3" names."""
    name, options = parse_spec(spec)
    if name not in SHIFT_OPTIONS:
        choices = ", ".join(SHIFT_OPTIONS)
        raise InputError(
            f"There is no shift {name!r}.{suggest(name, SHIFT_OPTIONS)} The shifts are {choices}."
        )
    taken = {key: option for key, option in options_of(Shift, 1).items() if key in SHIFT_OPTIONS[name]}
    return Shift(name, **validated(options, taken, f"the shift {name}"))


def make_trial(data: Data, shifts: Sequence[str], seed: int, split: Split | None = None) -> Trial:
    """The split of the run with this seed, unless one is given, and a test set or several for each shift.

    Only test items are shifted, so nothing shifted is used to fit or to choose.
    """
    parsed = [parse_shift(spec) for spec in dict.fromkeys(shifts)]
    domains = [shift for shift in parsed if shift.name in DOMAINS]
    if len(domains) > 1:
        raise InputError("A size or degree shift decides the split, so a run can have only one of them.")
    if domains and split is not None:
        raise InputError(
            f"The {domains[0].name} shift makes its own split, so it cannot be combined with a given one: "
            "yours, the published one, or that of --protocol paper."
        )
    shifted: Shifted = {}
    if domains:
        split, held_out = domain_split(_domain_values(data, domains[0]), data.labels, seed)
        shifted[domains[0].name] = (data, held_out)
    elif split is None:
        split = data.usual_split(seed)
    for shift in parsed:
        if shift.name == "resolution":
            shifted["resolution"] = _other_resolution(data, split.test)
        elif shift.name in DAMAGES:
            shifted |= _damaged(data, split.test, shift, seed)
    return Trial(split, shifted)


def domain_split(values: Tensor, labels: Tensor, seed: int) -> tuple[Split, Tensor]:
    """GOOD's covariate split (Gui et al. 2022): the part in distribution, and the shifted test items.

    In falling order of `values`, the first 60% are in distribution and the last 20% are shifted. The
    rest, GOOD's shifted validation set, is not used. Calibration and test each get 10% of all items.
    """
    items = labelled_items(labels).numpy()
    own = values.numpy()[items]
    items, tenth = items[np.argsort(-own, kind="stable")], len(items) // 10
    # A cut may only lie between different values, and must leave every part some items.
    cuts = np.cumsum(np.unique(-own, return_counts=True)[1])
    cuts = cuts[(cuts > 2 * tenth) & (cuts <= len(items) - tenth)]
    if not tenth or not len(cuts):
        raise InputError(
            f"A size or degree shift needs 10 or more labelled items that differ in it, but of these "
            f"{len(items)} too few do. Try the edges or noise shift."
        )
    familiar, unfamiliar = (cuts[np.abs(cuts - share * len(items)).argmin()] for share in DOMAIN_CUTS)
    shuffled = np.random.default_rng(seed).permutation(items[:familiar])
    parts = [*np.split(shuffled, [-2 * tenth, -tenth]), items[unfamiliar:]]
    *inside, held_out = (torch.from_numpy(np.sort(part)) for part in parts)
    return Split(*inside), held_out


def _domain_values(data: Data, shift: Shift) -> Tensor:
    """Each item's size or degree (a graph's is its mean degree), signed so that the lowest are held out."""
    values = data.sizes if shift.name == "size" else data.degrees
    if values is None:
        needs = "a set of graphs" if shift.name == "size" else "edges"
        raise InputError(f"The {shift.name} shift needs {needs}, which {data.name} does not have.")
    return values if shift.test == "low" else -values


def _other_resolution(data: Data, test: Tensor) -> tuple[Data, Tensor]:
    if data.other_resolution is None:
        raise InputError(
            f"The resolution shift needs graphs at two resolutions, which {data.name} does not have. "
            "Use digits, or CelebA with a list_landmarks_68.txt."
        )
    return data.other_resolution.around(test)


def _damaged(data: Data, test: Tensor, shift: Shift, seed: int) -> Shifted:
    if data.graph is None:
        raise InputError(f"The {shift.name} shift needs edges, which {data.name} does not have.")
    data, test = data.around(test)
    damage = DAMAGES[shift.name]
    return {
        f"{shift.name} {share:g}": (replace(data, graph=damage(data.graph, share, seed)), test)
        for share in shift.strength
    }
