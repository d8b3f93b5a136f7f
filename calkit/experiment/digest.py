"""Hashes of data and code, by which finished work is recognised."""

import dataclasses
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

import calkit
from calkit.graph import Graph
from calkit.ops.csr import Csr


def digest(*parts: Any) -> str:
    """A hash of plain values, tensors, graphs, and dataclasses and containers of them."""
    return xxhash.xxh3_128_hexdigest(repr(_plain(parts)).encode())


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        array = np.ascontiguousarray(value.cpu().numpy())
        return str(array.dtype), array.shape, xxhash.xxh3_128_hexdigest(array.data)
    if isinstance(value, Graph):
        return _plain([value.fingerprint, value.features])
    if isinstance(value, Csr):
        return _plain([value.shape, value.offsets, value.indices, value.values])
    if dataclasses.is_dataclass(value):
        return [_plain(getattr(value, field.name)) for field in dataclasses.fields(value) if field.compare]
    if isinstance(value, dict):
        return [(key, _plain(value[key])) for key in sorted(value)]
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


@cache
def code_digest() -> str:
    """A hash of calkit's own source. In a checkout, the version number says too little."""
    files = sorted(Path(calkit.__file__).parent.rglob("*.py"))
    return digest([file.read_text(encoding="utf-8") for file in files])
