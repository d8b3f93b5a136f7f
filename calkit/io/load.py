"""All the files of one job, joined by id into tensors with one row per node."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from calkit.errors import InputError
from calkit.graph import Graph
from calkit.io.align import align_labels, align_rows, nodes_of_edges, nodes_of_rows
from calkit.io.arrow import Cells, distinct, to_arrow
from calkit.io.edges import read_edges
from calkit.io.inputs import Inputs
from calkit.io.labels import Labels, read_label_matrix, read_labels, require_column_order
from calkit.io.layout import Layout
from calkit.io.matrices import Matrix, is_numbering, place_names, read_matrix
from calkit.io.node_sets import read_node_set
from calkit.io.nodes import Nodes
from calkit.io.paths import File, blaming
from calkit.task import Task
from calkit.utils import checks


def load_inputs(
    *,
    logits: File | None = None,
    probs: File | None = None,
    labels: File | None = None,
    known: File | None = None,
    edges: File | None = None,
    features: File | None = None,
    calibration: File | None = None,
    train: File | None = None,
    test: File | None = None,
    directed: bool = False,
    multilabel: bool = False,
    class_names: Sequence[str] | None = None,
    fitted: Layout | None = None,
) -> Inputs:
    """Read and join the given files.

    The nodes are the rows of the logits or probabilities; failing those, of the features; failing those,
    whatever has a label or an edge. `class_names` names the columns of scores, and `fitted` is an earlier
    job's `Inputs.layout`, to which the columns are matched.
    """
    fitted = fitted or Layout()
    job = _Job(multilabel, list(fitted.class_names or class_names or ()), fitted)
    if logits is not None and probs is not None:
        raise InputError("Pass only one of --logits and --probs.")
    if logits is not None:
        job.result.logits = job.read_scores(logits, "logits")
    if probs is not None:
        job.result.probs = job.read_scores(probs, "probs")
    attributes = None if features is None else job.read_features(features)
    label_files = {role: file for role, file in (("labels", labels), ("known", known)) if file is not None}
    sources = {role: job.read_labels(file, role) for role, file in label_files.items()}
    if edges is not None:
        job.result.graph = job.read_graph(edges, attributes, directed)
    elif attributes is not None:
        job.result.graph = Graph(torch.empty(2, 0, dtype=torch.long), len(job.nodes), attributes)
    for role, file in label_files.items():
        setattr(job.result, role, job.place_labels(file, sources[role]))
    for role, chosen in (("calibration", calibration), ("train", train), ("test", test)):
        setattr(job.result, role, None if chosen is None else job.read_node_set(chosen, role))
    return job.finish()


class _Job:
    """What is known so far, while one file after another is read."""

    def __init__(self, multilabel: bool, class_names: list[str], fitted: Layout) -> None:
        if len(set(class_names)) < len(class_names) or "" in class_names:
            raise InputError("--classes must list each class once, with commas between them.")
        self.multilabel, self.fitted = multilabel, fitted
        self.result = Inputs(class_names=class_names)
        self.layout = self.result.layout
        self.classes = 0  # how many the scores have, if there are any
        self.lone_column: list[str] | None = None  # its name, if one column stands for two classes
        self.nodes_are_final = False

    @property
    def nodes(self) -> Nodes:
        return self.result.nodes

    def _rows(self, file: File, matrix: Matrix) -> tuple[Tensor, np.ndarray]:
        if not self.nodes_are_final:
            self.result.nodes, self.nodes_are_final = nodes_of_rows(str(file), matrix), True
        return align_rows(matrix, self.nodes)

    def read_scores(self, file: File, role: str) -> Tensor:
        with blaming(file):
            matrix, listed = read_matrix(file, role), self.result.class_names
            self.classes = matrix.values.shape[1]
            checks.require_within(self.classes, checks.MAX_CLASSES, "classes")
            if self.classes == 1 and not self.multilabel:
                self.classes, self.lone_column = 2, matrix.columns
                matrix = replace(matrix, columns=None)
            if listed and len(listed) != self.classes:
                whose = "the calibrator was fitted on" if self.fitted.class_names else "--classes lists"
                raise InputError(f"it has {self.classes} classes, but {whose} {len(listed)}.")
            wanted = self.fitted.score_columns
            if not wanted and listed and None not in place_names(listed, matrix.columns or ()):
                wanted = listed
            matrix = matrix.in_order(wanted, "the calibrator was fitted on")
            self.layout.score_columns = matrix.columns
            scores, self.result.row_order = self._rows(file, matrix)
            return scores

    def read_features(self, file: File) -> Tensor:
        with blaming(file):
            matrix = read_matrix(file, "features", self.nodes.given_ids)
            matrix = matrix.in_order(self.fitted.feature_columns, "the calibrator was fitted on")
            self.layout.feature_columns = matrix.columns
            return self._rows(file, matrix)[0]

    def read_labels(self, file: File, role: str) -> Labels | Matrix:
        columns = self.result.class_names or self.layout.score_columns
        with blaming(file):
            ids = self.nodes.given_ids
            source: Labels | Matrix
            if self.multilabel:
                source = read_label_matrix(file, ids, columns)
            else:
                source = read_labels(file, role, _words(ids, columns))
            if not len(self.nodes):
                if source.ids is None and any(row < len(source) for row in source.blank_rows):
                    raise InputError(
                        "it has blank rows and no ids. Remove them, or write -1 for a missing label."
                    )
                self.result.nodes = nodes_of_rows(str(file), source)
            return source

    def read_graph(self, file: File, features: Tensor | None, directed: bool) -> Graph:
        with blaming(file):
            ends = read_edges(file, self.nodes.given_ids)
            checks.require_within(len(ends[0]), checks.MAX_EDGES, "edges")
            if self.nodes_are_final:
                edge_index = np.stack([self.nodes.find(end) for end in ends], dtype=np.int32)
            else:
                ids, places = distinct(*ends)
                self.result.nodes = nodes_of_edges(str(file), ids, self.nodes or None)
                edge_index = self.nodes.find(ids).astype(np.int32)[places].reshape(2, -1)
        self.layout.has_edges, self.layout.directed = True, directed
        return Graph(edge_index, len(self.nodes), features, undirected=not directed)

    def place_labels(self, file: File, source: Labels | Matrix) -> Tensor:
        with blaming(file):
            if isinstance(source, Labels):
                self.result.class_names = self.result.class_names or self._name_classes(source)
                return align_labels(source.numbered(self.result.class_names), source, self.nodes)
            width = source.values.shape[1]
            if width != (self.classes or width):
                raise InputError(f"it has {width} columns of labels, but the scores have {self.classes}.")
            named = self.layout.score_columns or source.columns or range(width)
            self.result.class_names = self.result.class_names or list(map(str, named))
            return align_labels(source.values, source, self.nodes)

    def _name_classes(self, labels: Labels) -> list[str]:
        if not self.classes:
            checks.require_within(len(labels.words) - 1, checks.MAX_CLASSES, "classes")
            return labels.own_classes()
        if names := labels.classes_of(self.layout.score_columns, self.classes):
            return names
        scores = Task().read_scores(self.result.logits, self.result.probs).numpy()
        names = labels.own_classes()
        require_column_order(names, align_labels(labels.numbered(names), labels, self.nodes).numpy(), scores)
        return names

    def read_node_set(self, file: File, role: str) -> Tensor:
        with blaming(file):
            chosen = torch.from_numpy(read_node_set(file, role, self.nodes))
            self.result.require_labels(chosen)
            return chosen

    def finish(self) -> Inputs:
        result = self.result
        checks.require_disjoint(calibration=result.calibration, train=result.train, test=result.test)
        if not result.class_names:
            result.class_names = list(map(str, self.layout.score_columns or range(self.classes)))
        _refuse_first_class(self.lone_column, result.class_names)
        self.layout.class_names = result.class_names
        return result


def _refuse_first_class(lone_column: list[str] | None, classes: list[str]) -> None:
    if lone_column and not is_numbering(lone_column) and place_names(lone_column, classes) == [0]:
        raise InputError(
            f"The only column of scores is called {lone_column[0]!r}, but a single column stands for the "
            f"second class, {classes[1]!r}. Add that column, or fit with --classes in the other order."
        )


def _words(ids: Cells | None, classes: Sequence[str] | None) -> Cells | None:
    """The text that a file of labels may hold."""
    parts = [] if ids is None or not pa.types.is_string(ids.type) else [ids]
    parts += [to_arrow(classes)] if classes else []
    return pa.chunked_array(parts) if parts else None
