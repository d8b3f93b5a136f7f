"""The one place where users' arrays are checked and turned into tensors."""

import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calkit.errors import CalibrationWarning, InputError
from calkit.utils import frames

UNKNOWN = -1
_IGNORE_INDEX = -100  # what torch's losses take for an unknown label
MAX_NODES = 500_000_000
MAX_EDGES = 20_000_000_000
MAX_CLASSES = 100_000
# Products of two logits, and their sums, must stay finite in float32.
MAX_LOGIT = 1e15
_FAR_FROM_ZERO = 1e3  # from here on float32 rounds a logit by more than 1e-5
_JUST_OVER_ONE = 1 + 1e-6
_MAYBE_LOGITS = "If these are logits, pass them as logits= (--logits on the command line)."


def as_tensor(value: Any, name: str) -> Tensor:
    """`value` as a dense tensor outside any autograd graph. It may share memory: never write to it."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_complex():
            raise InputError(f"{name} must be a dense array of real numbers.")
        tensor = value.detach() if value.requires_grad else value
        if tensor.is_inference() and not torch.is_inference_mode_enabled():
            # The same memory, as a tensor that autograd may keep for a backward pass.
            tensor = torch.from_dlpack(tensor)
        # torch implements few operations for its wide unsigned types.
        return tensor.long() if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64) else tensor
    # Asking numpy.ma itself would import it.
    if isinstance(value, np.ndarray) and np.any(getattr(value, "mask", False)):
        raise InputError(f"{name} has masked entries. Fill them first; an unknown label is -1.")
    try:
        array = frames.values_of(value) if frames.is_pandas(value) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        came = "None" if value is None else f"{type(value).__name__} of {array.dtype}"
        raise InputError(f"{name} must be an array of numbers, but it is {came}.")
    if not array.dtype.isnative or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if array.flags.writeable:
        return as_tensor(torch.from_numpy(array), name)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return as_tensor(torch.from_numpy(array), name)


def as_integers(value: Any, name: str) -> Tensor:
    """`value` as an integer tensor; whole numbers stored as floats are accepted."""
    tensor = as_tensor(value, name)
    if not tensor.is_floating_point():
        return tensor if tensor.dtype in (torch.int32, torch.int64) else tensor.long()
    broken = (tensor != tensor.round()) | ~(tensor.abs() < 2.0**62)
    if broken.any():
        raise InputError(f"{name} must hold whole numbers, but it has {tensor[broken][0].item()}.")
    return tensor.long()


def as_pairs(pairs: Any, nodes: int | None) -> Tensor:
    """[2, M] int64 numbers of nodes, of which there are `nodes`, if that is known."""
    ends = as_integers(pairs, "pairs").long()
    if ends.ndim != 2 or len(ends) != 2:
        hint = " Transpose it." if ends.ndim == 2 and ends.shape[1] == 2 else ""
        raise InputError(f"pairs must have the shape [2, pairs], but it has {list(ends.shape)}.{hint}")
    if nodes is not None and ends.numel():
        low, high = _ends(ends)
        if low < 0 or high >= nodes:
            node = low if low < 0 else high
            raise InputError(f"pairs has the node {node}, but there are {nodes} nodes, numbered from 0.")
    return ends


def first_true(mask: Tensor) -> int:
    """The first row of `mask` that has a true entry."""
    return int(mask.nonzero()[0, 0])


def _ends(values: Tensor) -> tuple[float, float]:
    """The least and the largest entry, in one pass with no copy; both are NaN if any entry is."""
    low, high = torch.aminmax(values)
    return low.item(), high.item()


def largest_magnitude(values: Tensor) -> float:
    return max(map(abs, _ends(values))) if values.numel() else 0.0


def require_finite(values: Tensor, name: str) -> None:
    if not math.isfinite(largest_magnitude(values)):
        raise InputError(f"{name} has NaN or infinity, first in row {first_true(~values.isfinite())}.")


def require_within(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InputError(f"{count:,} {what} are more than calkit's limit of {limit:,}.")


def as_table(value: Any, name: str) -> tuple[Tensor, float]:
    """A [N, K] float32 or float64 tensor, and the rounding error of the type in which it came."""
    table = as_tensor(value, name)
    if table.ndim == 1:
        table = table[:, None]
    if table.ndim != 2 or 0 in table.shape:
        raise InputError(f"{name} must have the shape [items, classes], but it has {list(table.shape)}.")
    require_within(table.shape[0], MAX_NODES, f"rows of {name}")
    require_within(table.shape[1], MAX_CLASSES, f"classes (columns of {name})")
    rounding = torch.finfo(table.dtype).eps if table.is_floating_point() else 0.0
    return table if table.dtype in (torch.float32, torch.float64) else table.float(), rounding


def _row_off_one(table: Tensor, rounding: float) -> int | None:
    """The first row that does not sum to 1."""
    # The second term admits probabilities that were exported with four decimals.
    tolerance = max(2 * rounding, min(5e-5 * table.shape[1] + 1e-3, 0.01))
    sums = table.sum(1)
    low, high = _ends(sums)
    return None if max(1 - low, high - 1) <= tolerance else first_true((sums - 1).abs() > tolerance * 0.999)


def _require_moderate(table: Tensor, low: float, high: float) -> None:
    """Refuses logits whose least and largest entries are these, if they are NaN or too large."""
    if not -MAX_LOGIT <= low <= high <= MAX_LOGIT:
        require_finite(table, "logits")
        row = first_true(table.abs() > MAX_LOGIT)
        raise InputError(f"logits has a value beyond ±{MAX_LOGIT:g}, first in row {row}.")


def as_log_odds(logits: Any) -> Tensor:
    """Finite [N, L] logits, each of a label of its own."""
    table = as_table(logits, "logits")[0]
    _require_moderate(table, *_ends(table))
    return table


def convert_logits(logits: Any) -> tuple[Tensor, float]:
    """`as_table` for logits. One column is read as the log-odds of the second of two classes."""
    table, rounding = as_table(logits, "logits")
    return torch.cat([torch.zeros_like(table), table], dim=1) if table.shape[1] == 1 else table, rounding


def check_logits(table: Tensor, rounding: float, ends: tuple[float, float] | None = None) -> None:
    """A caller that has the least and the largest entry, as `ends`, spares a pass over the table."""
    low, high = ends or _ends(table)
    _require_moderate(table, low, high)
    # A first column of zeros is what `convert_logits` gives to log-odds.
    if low >= 0 and high < 1.01 and _row_off_one(table, rounding) is None and table[:, 0].any():
        warnings.warn(
            "Every row of logits is non-negative and sums to 1. If these are probabilities, "
            "pass them as probs= (--probs on the command line).",
            CalibrationWarning,
            skip_file_prefixes=(str(Path(__file__).parents[1]),),
        )


def as_logits(logits: Any) -> Tensor:
    """Finite [N, K] logits."""
    table, rounding = convert_logits(logits)
    check_logits(table, rounding)
    return table


def as_fractions(probs: Any) -> tuple[Tensor, float]:
    """A table of numbers from 0 to 1, and the rounding error of the type in which it came."""
    table, rounding = as_table(probs, "probs")
    low, high = _ends(table)
    if not (low >= 0 and high <= _JUST_OVER_ONE):
        require_finite(table, "probs")
        row = first_true((table < 0) | (table > _JUST_OVER_ONE))
        raise InputError(f"probs has a value outside [0, 1], first in row {row}. {_MAYBE_LOGITS}")
    return table.clamp(max=1) if high > 1 else table, rounding


def as_probs(probs: Any) -> Tensor:
    """[N, K] probabilities. One column is read as the probability of the second of two classes."""
    table, rounding = as_fractions(probs)
    if table.shape[1] == 1:
        return torch.cat([1 - table, table], dim=1)
    if (off := _row_off_one(table, rounding)) is not None:
        raise InputError(f"Row {off} of probs sums to {table[off].sum():.6g}, not 1. {_MAYBE_LOGITS}")
    return table


def require_one_of(logits: Any, probs: Any) -> None:
    if (logits is None) == (probs is None):
        raise InputError("Pass exactly one of logits and probs.")


def floored_log(probs: Tensor) -> Tensor:
    return probs.clamp(min=torch.finfo(torch.float32).tiny).log()


def near_zero(logits: Tensor) -> Tensor:
    """Shifts each float64 row that lies far from 0, where float32 would round away its differences."""
    if logits.dtype != torch.float64 or largest_magnitude(logits) < _FAR_FROM_ZERO:
        return logits
    top = logits.amax(1, keepdim=True)
    return logits - torch.where(top.abs() < _FAR_FROM_ZERO, 0, top)


def as_nodes(nodes: Any, n: int, name: str, *, allow_empty: bool = False) -> Tensor:
    """Sorted int64 indices, from a boolean mask of length `n` or from distinct indices."""
    chosen = as_tensor(sorted(nodes) if isinstance(nodes, set | frozenset) else nodes, name)
    if chosen.ndim == 2 and chosen.shape[1] == 1:
        chosen = chosen[:, 0]
    if chosen.ndim != 1:
        raise InputError(
            f"{name} must be one mask or list of indices, but its shape is {list(chosen.shape)}."
        )
    if chosen.dtype == torch.bool and len(chosen) != n:
        raise InputError(f"{name} is a mask of length {len(chosen)}, but there are {n} nodes.")
    indices = chosen.nonzero()[:, 0] if chosen.dtype == torch.bool else _as_indices(chosen, n, name)
    if not len(indices) and not allow_empty:
        raise InputError(f"{name} selects no nodes.")
    return indices


def _as_indices(chosen: Tensor, n: int, name: str) -> Tensor:
    indices = as_integers(chosen, name).long()
    if not len(indices):
        return indices
    listed = indices.numpy(force=True)
    low, high = listed.min(), listed.max()
    if low < 0 or high >= n:
        raise InputError(f"{name} has the node {low if low < 0 else high}, but there are {n} nodes, from 0.")
    if (listed[1:] > listed[:-1]).all():
        return indices
    if high <= 1 and len(indices) == n > 2:
        # As indices, more than two zeros and ones would repeat, so this can only be a mask.
        return indices.nonzero()[:, 0]
    indices = indices.sort().values
    repeats = indices[1:] == indices[:-1]
    if repeats.any():
        hint = f" As a mask it has length {len(indices)}, but there are {n} nodes." if high <= 1 else ""
        raise InputError(f"{name} lists the node {int(indices[first_true(repeats)])} more than once.{hint}")
    return indices


def as_labels(labels: Any, nodes: Tensor | None, n: int, classes: int, name: str = "labels") -> Tensor:
    """The int64 classes of `nodes` (of all nodes if None). No other label is read."""
    table = as_tensor(labels, name)
    table = table[:, 0] if table.ndim == 2 and table.shape[1] == 1 else table
    if table.shape != (n,):
        hint = " For several labels per item pass multilabel=True; for one-hot rows, their argmax."
        hint = hint if table.shape == (n, classes) else ""
        raise InputError(f"{name} has the shape {list(table.shape)}, but [{n}] is needed.{hint}")
    return _labels_within(table, nodes, 0, classes - 1, name)


def as_label_table(labels: Any, nodes: Tensor | None, n: int, columns: int) -> Tensor:
    """The [nodes, columns] labels of a multi-label task: 0, 1 and -1 (missing)."""
    table = as_tensor(labels, "labels")
    table = table[:, None] if table.ndim == 1 else table
    if table.shape != (n, columns):
        raise InputError(f"labels has the shape {list(table.shape)}, but {[n, columns]} is needed.")
    return _labels_within(table, nodes, UNKNOWN, 1, "labels")


def _labels_within(table: Tensor, nodes: Tensor | None, lowest: int, highest: int, name: str) -> Tensor:
    if nodes is not None:
        table = table.index_select(0, nodes.to(table.device))
    values = _whole_labels(table, name)
    low, high = _ends(values) if values.numel() else (lowest, highest)
    if low < lowest or high > highest:
        wrong = (values < lowest) | (values > highest)
        row, label = first_true(wrong), int(values[wrong][0])
        node = row if nodes is None else int(nodes[row])
        if label == UNKNOWN:
            raise InputError(f"Node {node} has no label, but it is among the chosen nodes.")
        raise InputError(f"Node {node} has the label {label}, but {name} must be from 0 to {highest}.")
    return values


def _whole_labels(table: Tensor, name: str) -> Tensor:
    values = as_integers(table.nan_to_num(UNKNOWN) if table.is_floating_point() else table, name).long()
    is_signed = values.numel() and values.min() < UNKNOWN
    return values.masked_fill(values == _IGNORE_INDEX, UNKNOWN) if is_signed else values


def as_known(known: Any, n: int, classes: int, name: str = "known") -> Tensor:
    """[N] labels with -1 where unknown."""
    table = as_tensor(known, name)
    if table.numel() != n or table.ndim > 2:
        raise InputError(f"{name} has the shape {list(table.shape)}, but there are {n} nodes.")
    return _labels_within(table.reshape(n), None, UNKNOWN, classes - 1, name).clone()


def as_weights(weights: Any, rows: Tensor | None, n: int) -> Tensor:
    """The float64 sample weights of `rows` (of all n if None), on the CPU. No other weight is read."""
    table = as_tensor(weights, "weights")
    if table.shape not in ((n,), (n, 1)):
        raise InputError(f"weights has the shape {list(table.shape)}, but [{n}] is needed: one for each row.")
    values = table.reshape(n).cpu().double()
    values = values if rows is None else values[rows.cpu()]
    if (wrong := ~(values.isfinite() & (values >= 0))).any():
        row = first_true(wrong)
        raise InputError(
            f"Node {row if rows is None else int(rows[row])} has the weight {values[row]:g}, "
            "but weights must be finite and not negative."
        )
    if not values.any():
        raise InputError("Every weight of the chosen nodes is 0.")
    return values


def require_disjoint(**node_sets: Tensor | None) -> None:
    """Refuse index sets that share nodes."""
    given = [(name, nodes) for name, nodes in node_sets.items() if nodes is not None]
    for position, (name, nodes) in enumerate(given):
        for other_name, other in given[position + 1 :]:
            shared = int(np.isin(nodes.cpu().numpy(), other.cpu().numpy()).sum())
            if shared:
                raise InputError(
                    f"{name} and {other_name} overlap in {shared} node{'s' * (shared > 1)}; "
                    "they must be disjoint."
                )
