"""From a name or a path to a `GraphSet`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from calkit.collections.graphset import GraphSet
from calkit.data.resolving import resolve
from calkit.registry import registry_with


def load_collection(name_or_path: str | Path, *, plugins: Iterable[Any] = ()) -> GraphSet:
    """A TU folder, a table of SMILES, CelebA's folder, or a registered name such as "digits".

    Any other name is looked for in $CALKIT_DATA and $CALKIT_DATA/raw. "celeba-68", or the path of
    list_landmarks_68.txt, is CelebA at the fine resolution.
    """
    return resolve(registry_with(plugins), name_or_path).load_as("graph")
