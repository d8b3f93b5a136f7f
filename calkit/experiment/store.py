"""Finished work on disk: a JSON record for each cell and training, and the trained logits."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
from torch import Tensor

from calkit.utils.files import atomic_path

Record = dict[str, Any]


def write_json(path: Path, content: Any) -> None:
    with atomic_path(path) as draft:
        draft.write_bytes(msgspec.json.encode(content))


@dataclass
class Store:
    """Every file appears whole or not at all. One that is damaged or out of date counts as missing."""

    folder: Path
    is_current: Callable[[Record], bool]

    def record(self, key: str) -> Record | None:
        try:
            record = msgspec.json.decode((self.folder / f"{key}.json").read_bytes())
            return record if self.is_current(record) else None
        except (OSError, msgspec.DecodeError, KeyError, TypeError):
            return None

    def logits(self, key: str) -> dict[str, Tensor] | None:
        try:
            return safetensors.torch.load((self.folder / f"{key}.safetensors").read_bytes())
        except (OSError, safetensors.SafetensorError):
            return None

    def save(self, key: str, record: Record, logits: dict[str, Tensor] | None = None) -> None:
        if logits:
            with atomic_path(self.folder / f"{key}.safetensors") as draft:
                draft.write_bytes(safetensors.torch.save(logits))
        write_json(self.folder / f"{key}.json", record)
