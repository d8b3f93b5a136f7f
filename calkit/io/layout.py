"""What a saved calibrator remembers of the files that it was fitted on."""

from collections.abc import Mapping
from typing import Any

import msgspec

from calkit.errors import InputError


class Layout(msgspec.Struct):
    """Later files are matched to these names. Each is None where the columns had none."""

    class_names: list[str] | None = None
    score_columns: list[str] | None = None
    feature_columns: list[str] | None = None
    has_edges: bool = False
    directed: bool = False

    def as_metadata(self) -> dict[str, Any]:
        return msgspec.to_builtins(self)

    @staticmethod
    def from_metadata(metadata: Mapping[str, Any]) -> "Layout":
        try:
            return msgspec.convert(metadata, Layout)
        except msgspec.ValidationError as error:
            raise InputError(f"its metadata is damaged: {error}.") from error
