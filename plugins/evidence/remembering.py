"""A module's last pass over a graph, which a second call on the same inputs reuses."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import xxhash
from torch.nn import Module

import calkit
from calkit import Batch

# Beside the modules, so that a copy or a pickle of one holds no predictions.
_LATEST: WeakKeyDictionary[Module, tuple[Any, Any]] = WeakKeyDictionary()


def remembered[Result](module: Module, batch: Batch, compute: Callable[[Batch], Result]) -> Result:
    """compute(batch). Inputs are compared by content, since an array may have been refilled."""
    graph, context, digest = batch.graph, batch.context, xxhash.xxh3_128()
    for tensor in (context.logits, context.known, *module.buffers()):
        digest.update(tensor.detach().cpu().contiguous().numpy().data)
    features = graph.feature_fingerprint, graph.num_features
    key = digest.digest(), graph.fingerprint, features, graph.device, calkit.backend_name()
    if (latest := _LATEST.get(module)) is None or latest[0] != key:
        del latest  # the old result goes before the new pass needs the room
        _LATEST.pop(module, None)
        latest = _LATEST[module] = key, compute(batch)
    return latest[1]
