"""All the files of one job, joined by id into tensors with one row per node."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from calkit import spill
from calkit.errors import InputError, listing
from calkit.graph import Graph
from calkit.io import names
from calkit.io.formats import read_file
from calkit.io.formats.cells import to_arrow
from calkit.io.formats.table import Array, Table
from calkit.io.graphs import GraphReader
from calkit.io.inputs import Inputs, Layout
from calkit.io.join import Nodes
from calkit.io.pairs import PairList
from calkit.io.roles.columns import Rows, as_table, rows_of, value_column
from calkit.io.roles.decisions import Decisions, as_decisions
from calkit.io.roles.edges import EdgeList, as_edges
from calkit.io.roles.labels import UNKNOWN, Labels, as_flags
from calkit.io.roles.matrices import as_fitted, as_matrix, in_order
from calkit.io.roles.node_sets import as_node_set
from calkit.io.roles.relations import TypeTable, as_type_table, is_typed, rows_of_type
from calkit.io.roles.samples import as_groups, as_weights
from calkit.io.spec import FileSpec, each_file
from calkit.task import Task
from calkit.utils import checks
from calkit.utils.files import File, blaming


def load_inputs(
    *,
    logits: File | None = None,
    probs: File | None = None,
    features: File | None = None,
    labels: File | None = None,
    known: File | None = None,
    edges: File | Sequence[File] | None = None,
    types: File | None = None,
    pairs: File | None = None,
    calibration: File | None = None,
    train: File | None = None,
    test: File | None = None,
    held_out: File | None = None,
    decisions: File | None = None,
    weights: File | None = None,
    groups: File | None = None,
    directed: bool = False,
    node_type: str | None = None,
    plain_edges: bool = False,
    multilabel: bool = False,
    class_names: Sequence[str] | None = None,
    fitted: Layout | None = None,
) -> Inputs:
    """Read and join the given files, each a path or `FILE::COLUMN,KEY=VALUE`.

    `class_names` names the columns of scores. `fitted` is an earlier job's `Inputs.layout`, to which the
    columns are matched. Several `edges` are a file for each relation, and `node_type` is the type that the
    other files cover. With `plain_edges`, weights are not read, nor types unless there is a `node_type`.
    With `pairs`, all files but the edges, types and features have a row for each pair.
    """
    given = {role: file for role, file in locals().items() if role in _STEPS and file}
    edge_files = [FileSpec.parse(file) for file in each_file(given.pop("edges", None))]
    specs = {role: FileSpec.parse(file) for role, file in given.items()}
    if {"logits", "probs"} <= specs.keys():
        raise InputError("Pass only one of --logits and --probs.")
    fitted = fitted or Layout()
    classes = list(fitted.class_names or class_names or ())
    if len(set(classes)) < len(classes) or "" in classes:
        raise InputError("--classes must list each class once, with commas between them.")
    if (node_type or types) and not edge_files:
        raise InputError("--node-type and --types describe the edges. Pass --edges too.")
    layout = Layout(directed=directed, node_type=node_type or fitted.node_type)
    job = _Job(specs, Task.of(multilabel), fitted, Inputs(class_names=classes, layout=layout), plain_edges)
    return job.run(edge_files) if pairs is None else _on_pairs(job, FileSpec.parse(pairs), edge_files)


def _on_pairs(job: "_Job", file: FileSpec, edge_files: list[FileSpec]) -> Inputs:
    """The graph has the nodes and the other files have the pairs, so they are read as two jobs."""
    if spill.current():
        raise InputError(
            "With --pairs the job must fit in memory. Pass a larger --memory and no --scheduler."
        )
    with blaming(file.path, (pa.ArrowException,)):
        pairs = PairList.of(job.read("pairs", file), file)
        named = Inputs(job.result.nodes if "features" in job.specs else pairs.nodes, layout=job.result.layout)
    of_nodes = {role: job.specs.pop(role) for role in list(job.specs) if role in ("features", "types")}
    whole, result = replace(job, specs=of_nodes, result=named).run(edge_files), job.result
    if whole.graph is not None and whole.graph.types and len(whole.graph.types.counts) > 1:
        raise InputError("--pairs needs a graph with one type of node. In Python, pairs= takes any graph.")
    with blaming(file.path, (pa.ArrowException,)):
        result.pairs, result.pair_ids = torch.from_numpy(pairs.numbered(whole.nodes)), pairs.ends
    result.nodes, result.graph = pairs.rows, whole.graph
    result.summary += [f"Read pairs from {file.path}: {pairs.summary}.", *whole.summary]
    return replace(job, pairs=pairs).run([])


@dataclass
class _Job:
    """What is known so far. Each step reads the file of one role, and says what it found."""

    specs: dict[str, FileSpec]
    task: Task
    fitted: Layout
    result: Inputs
    plain_edges: bool
    width: int = 0  # how many classes the scores have
    header: Sequence[str] = ()  # of the scores
    attributes: Any = None
    type_table: TypeTable | None = None
    pairs: PairList | None = None

    def run(self, edge_files: list[FileSpec]) -> Inputs:
        for role, step in _STEPS.items():
            if role == "edges":
                self.edges(edge_files)
            elif role in self.specs:
                with blaming(path := self.specs[role].path, (pa.ArrowException,)):
                    self.result.summary.append(f"Read {role} from {path}: {step(self, role)}.")
        return self.finish()

    def read(self, role: str, file: FileSpec | None = None) -> Table | Array:
        file, ids = file or self.specs[role], self.result.nodes.given_ids
        if role != "edges" and (file.weight or file.source_type or file.target_type or file.relation):
            raise InputError("weight=, source_type=, target_type= and relation= are for edges.")
        if (file.value and role not in names.SPLITS) or (file.unknown and role not in _MAY_BE_UNKNOWN):
            raise InputError("value= is for sets of nodes, and unknown= for labels and groups.")
        file.id = file.id or next((s.id for s in self.specs.values() if s.id and s.path == file.path), None)
        words = [] if ids is None or not pa.types.is_string(ids.type) else [ids]
        if role in ("labels", "known") and not self.task.multilabel:
            words += [to_arrow(classes)] if (classes := self.result.class_names or self.header) else []
        content = read_file(file, role, pa.chunked_array(words) if words else None)
        if self.pairs is not None:
            return self.pairs.keyed(content)
        return (
            content
            if role in ("edges", "types", "pairs")
            else rows_of_type(content, self.result.layout.node_type)
        )

    def taken(self, role: str) -> list[str]:
        """The columns that other options name in the same file; for features, the labels' in any file."""
        own = self.specs[role]
        others = [spec for spec in self.specs.values() if spec.path == own.path]
        others += [self.specs["labels"]] if role == "features" and "labels" in self.specs else []
        return [name for spec in others for name in spec.use if name not in ("*", *own.use)]

    def nodes_for(self, rows: Rows, role: str) -> Nodes:
        """The first file that is read says which nodes there are."""
        if not len(self.result.nodes):
            self.result.nodes = Nodes.of_rows(str(self.specs[role].path), rows)
        return self.result.nodes

    def scores(self, role: str) -> str:
        content = self.read(role)
        if isinstance(content, Array) and content.values.ndim == 3 and not content.is_sparse:
            merged = self.task.merged(content.values, role).numpy()
            content = replace(content, values=merged, title=f"{len(content.values)} members, each an array")
        rows, listed = as_matrix(content, role, self.taken(role)), self.result.class_names
        self.width = max(rows.values.shape[1], self.task.fewest_columns)
        checks.require_within(self.width, checks.MAX_CLASSES, "classes")
        if listed and len(listed) != self.width:
            source = "the calibrator or the first file has" if self.fitted.class_names else "--classes lists"
            raise InputError(f"it has {self.width} classes, but {source} {len(listed)}.")
        rows = in_order(rows, [self.fitted.score_columns, listed], strict=bool(self.fitted.score_columns))
        self.header = rows.columns or []
        if len(self.header) == self.width:
            self.result.layout.score_columns = names.undecorated(self.header)
        values, self.result.row_order = self.nodes_for(rows, role).arrange(rows)
        setattr(self.result, role, values)
        return f"{rows.summary}; {self.width} {self.task.columns}"

    def features(self, role: str) -> str:
        fitted = self.fitted.feature_columns or []
        content = as_fitted(self.read(role), fitted)
        rows = as_matrix(content, role, self.taken(role), self.result.nodes.given_ids)
        rows = in_order(rows, [fitted], strict=True)
        self.result.layout.feature_columns = rows.columns
        self.attributes = self.nodes_for(rows, role).arrange(rows)[0]
        return rows.summary

    def labels(self, role: str) -> str:
        rows = self._several_labels(role) if self.task.multilabel else self._one_label(role)
        labels = self.nodes_for(rows, role).spread(rows, UNKNOWN)
        setattr(self.result, role, torch.from_numpy(labels))
        unlabelled = (labels == UNKNOWN).reshape(len(labels), -1).all(1).sum()
        classes = f"{self.task.columns} {listing(self.result.class_names)}"
        return f"{rows.summary}; {classes}; {unlabelled:,} {self.result.nodes.kind}s unlabelled"

    def _several_labels(self, role: str) -> Rows:
        result, rows = self.result, as_matrix(self.read(role), role, self.taken(role))
        rows = in_order(rows, [result.class_names or result.layout.score_columns], strict=True)
        width = rows.values.shape[1]
        if width != (self.width or width):
            raise InputError(f"it has {width} columns of labels, but the scores have {self.width}.")
        named = result.layout.score_columns or names.undecorated(rows.columns or []) or range(width)
        result.class_names = result.class_names or list(map(str, named))
        return replace(rows, values=as_flags(rows.values, self.specs[role].unknown))

    def _one_label(self, role: str) -> Rows:
        result, table = self.result, as_table(self.read(role))
        column = value_column(table, role)
        labels = Labels.of(column, self.specs[role].unknown)
        rows = rows_of(table, column, labels.codes)
        header = self.header if len(self.header) == self.width else ()
        result.class_names = result.class_names or labels.classes(header, self.width)
        if not result.class_names:  # the labels are names, but the scores' columns have none
            scores = self.task.read_scores(result.logits, result.probs).numpy()
            result.class_names = labels.classes_by_scores(scores[result.nodes.join(rows)])
        if not self.fitted.class_names:
            labels.require_clear_minus_one(result.class_names)
        return replace(rows, values=labels.numbered(result.class_names))

    def types(self, role: str) -> str:
        self.type_table, summary = as_type_table(as_table(self.read(role)))
        return summary

    def edges(self, files: list[FileSpec]) -> None:
        if not files:
            return
        result, layout = self.result, self.result.layout
        layout.has_edges, layout.edge_weights = True, [file.weight for file in files if file.weight]
        lists = [self._edge_list(file, len(files)) for file in files]
        reader = GraphReader(result, self.attributes, adds_nodes=not self.width and self.attributes is None)
        with blaming(files[0].path):
            typed = layout.node_type or self.type_table or (not self.plain_edges and is_typed(lists[0]))
        if typed or len(lists) > 1:
            result.graph = reader.typed(lists, self.type_table, self.fitted)
        else:
            result.graph = reader.plain(lists[0])
        result.summary += [f"Read edges from {edges.file.path}: {edges}." for edges in lists]

    def _edge_list(self, file: FileSpec, count: int) -> EdgeList:
        """What weight= named in the fit serves again, if the file has it."""
        earlier = self.fitted.edge_weights
        file.weight = file.weight or ("none" if earlier == ["none"] * count else None)
        with blaming(file.path, (pa.ArrowException,)):
            content = self.read("edges", file)
            if isinstance(content, Table):
                file.weight = file.weight or next((name for name in earlier if name in content.by_name), None)
            edges = as_edges(
                content, file, not self.plain_edges, typed=self.result.layout.node_type is not None
            )
            checks.require_within(len(edges), checks.MAX_EDGES, "edges")
        return edges

    def node_set(self, role: str) -> str:
        rows = as_node_set(self.read(role), role)
        chosen = torch.from_numpy(np.sort(self.result.nodes.join(rows)[rows.values]).astype(np.int64))
        if not len(chosen):
            raise InputError(f"it selects no {self.result.nodes.kind}s.")
        self.result.require_labels(chosen)
        setattr(self.result, role, chosen)
        return f"{rows.summary}; {len(chosen):,} {self.result.nodes.kind}s chosen"

    def weights(self, role: str) -> str:
        rows = as_weights(as_table(self.read(role)))
        self.result.weights = torch.from_numpy(self.nodes_for(rows, role).spread(rows, np.nan))
        return rows.summary

    def groups(self, role: str) -> str:
        rows = as_groups(as_table(self.read(role)))
        self.result.groups = self.nodes_for(rows, role).spread(rows, "")
        return f"{rows.summary}; groups {listing(sorted(set(rows.values) - {''}))}"

    def decisions(self, role: str) -> str:
        rows, form, positive = as_decisions(self.read(role), self.result.class_names)
        self.result.decisions = Decisions(form, self.nodes_for(rows, role).arrange(rows)[0], positive)
        return form

    def finish(self) -> Inputs:
        result, layout = self.result, self.result.layout
        checks.require_disjoint(calibration=result.calibration, train=result.train, test=result.test)
        if result.graph is None and self.attributes is not None:
            result.graph = Graph(torch.empty(2, 0, dtype=torch.long), len(result.nodes), self.attributes)
        classes = result.class_names or list(map(str, layout.score_columns or range(self.width)))
        result.class_names = layout.class_names = classes
        lone = names.undecorated(self.header) if len(self.header) < self.width else []
        if lone and not names.is_numbering(lone) and names.places(lone, classes) == [0]:
            raise InputError(
                f"A single column stands for the second class, {classes[1]!r}, but it is called {lone[0]!r}. "
                "Add the other column, or fit with --classes in the other order."
            )
        return result


_MAY_BE_UNKNOWN = ("labels", "known", "groups")
# In this order, so that the nodes are the rows of the scores, else of the features, else all that are named.
_STEPS: dict[str, Any] = {"logits": _Job.scores, "probs": _Job.scores, "features": _Job.features}
_STEPS |= {"labels": _Job.labels, "known": _Job.labels, "types": _Job.types, "edges": _Job.edges}
_STEPS |= dict.fromkeys(names.SPLITS, _Job.node_set) | {"weights": _Job.weights, "groups": _Job.groups}
_STEPS |= {"decisions": _Job.decisions}
ROLES = (*_STEPS, "pairs")
