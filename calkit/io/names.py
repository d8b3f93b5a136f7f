"""What people call the columns of their tables and the arrays of their archives."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

# Patterns for `is_called`.
ID = "ids?|nodes?|nodeids?|nid|vertex|graphid"
WEAK_ID = "item|key|name"  # these often stand beside the real ids
LABEL = "labels?|ytrue|truelabel|y|class|targets?|category"
SOURCE = "(source|src)(id)?|startid|from(nodeid)?|node1|id1"
TARGET = "(target|dst)(id)?|endid|to(nodeid)?|node2|id2|dest|destination"
EDGE_WEIGHT = "(edge)?weights?"
SOURCE_TYPE, TARGET_TYPE = "(source|src|from|start|head)n?type", "(target|dst|dest|to|end|tail)n?type"
RELATION = "relation(ship)?(type)?|rel(type)?|e(dge)?type"
NODE_TYPE = "(n|node)?type"
SPLIT = "split|set|subset|partition"
PREDICTION = "(classifier)?prediction|predicted|y?pred"
IN_SET, ANSWERED, FLAGGED = "in_set", "answered", "flagged"  # how `apply` names a rule's decisions
DECISION = "inset.*|answered|flagged.*"
# The words for each set, best first: cal beside val is a set of its own.
SPLITS = {
    "train": ["train(ing)?"],
    "calibration": ["cal(ib|ibration)?", "val(id|idation)?"],
    "test": ["test(ing)?"],
    "held_out": ["h[eo]ld[ _-]?out"],
}
SETS = {role: [f"(is)?{w}(masks?|idx|index|ids)?" for w in words] for role, words in SPLITS.items()}
ANY_SPLIT, ANY_SET = ("|".join(w for words in each.values() for w in words) for each in (SPLITS, SETS))
# What may stand beside ids, scores or features. Only the second kind cannot be the name of a value.
BESIDE = f"{LABEL}|{SPLIT}|{PREDICTION}|{ANY_SET}"
NO_VALUE = f"labels?|ytrue|truelabel|split|{PREDICTION}|({ANY_SPLIT})mask"
# By role, best first.
USUAL = SETS | {
    "logits": ["logits", "z"],
    "probs": ["probs", "probabilities|p"],
    "features": ["features", "x|attr|attrmatrix"],
    "edges": ["edgeindex", "edges|adj|adjacency"],
    "pairs": ["pairs|edgelabelindex"],
    "labels": ["labels?", "edgelabel", LABEL],
    "known": ["known", "labels?", LABEL],
    "weights": ["(sample)?weights?"],
    "types": [NODE_TYPE, "kind"],
    "groups": ["groups?"],
    "decisions": [DECISION],
}
_HEADER = f"{WEAK_ID}|{LABEL}|{SOURCE}|{TARGET}|{SPLIT}|known|weights?|groups?|index|logits?|mask|smiles"
_HEADER += f"|{EDGE_WEIGHT}|{SOURCE_TYPE}|{TARGET_TYPE}|{RELATION}"
_NEO4J_TYPE = r".*:(ID|START_ID|END_ID|LABEL)(\(.*\))?$|:(int|long|float|double|boolean|string)$"
_DECORATION = (
    r"(?i)^(logits?|probs?|proba|probability|score|class|col|column|output|[pzxv])([ _.:-]|(?=\d+$))"
    r"|[ _.](logit|prob|probability|score)$"
)


def is_called(name: str, pattern: str) -> bool:
    """Letter case, punctuation and Neo4j's types do not count: Node_ID is nodeid, and a:ID(B) is id."""
    return bool(re.fullmatch(pattern, re.sub(r"[\W_]+", "", re.sub(_NEO4J_TYPE, r"\1", name).casefold())))


def best_called(present: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """The names that fit the first pattern that any fits."""
    return next(filter(None, ([name for name in present if is_called(name, p)] for p in patterns)), [])


def names_ids(name: str) -> bool:
    return is_called(name, ID) or bool(re.search(r"(?i:[ _.]id)$|[a-z]I[dD]$", name))


def is_usual(name: str) -> bool:
    """Whether it is a usual name for a column of ids, labels or edge ends."""
    return is_called(name, _HEADER) or names_ids(name)


def fold(name: str) -> str:
    """`name` without its letter case and the choice among Unicode's ways to write it."""
    return unicodedata.normalize("NFKC", name).casefold()


def undecorated(columns: Sequence[str]) -> list[str]:
    """The classes that score columns stand for: logit_cat and logit_dog are cat and dog."""
    if all(re.search(_DECORATION, name) for name in columns):
        return [re.sub(_DECORATION, "", name, count=1) for name in columns]
    return list(columns)


def places(wanted: Sequence[str], present: Sequence[str]) -> list[int]:
    """Where each wanted name stands, or -1. Letter case counts only where nothing else differs."""
    folded = Counter(map(fold, present))
    alike = {fold(name): place for place, name in enumerate(present) if folded[fold(name)] == 1}
    exact = {name: place for place, name in enumerate(present)}
    return [exact.get(name, alike.get(fold(name), -1)) for name in wanted]


def is_numbering(columns: Sequence[str]) -> bool:
    return any(undecorated(columns) == [str(i + first) for i in range(len(columns))] for first in (0, 1))
