"""How users name a file and its columns: FILE, or FILE::COLUMN,COLUMN,KEY=VALUE."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec

from calkit.errors import InputError
from calkit.utils.files import File


class FileSpec(msgspec.Struct, forbid_unknown_fields=True):
    """A path and the settings after it. docs/files.md says what each means."""

    path: Path = Path()
    use: list[str] = []
    skip: list[str] = []
    unknown: list[str] = []
    value: list[str] = []
    id: str | None = None
    header: Literal["yes", "no"] | None = None
    sheet: str | None = None
    name: str | None = None
    weight: str | None = None
    source_type: str | None = None
    target_type: str | None = None
    relation: str | None = None

    @staticmethod
    def parse(file: File) -> "FileSpec":
        text = os.fspath(file)
        # A path may hold "::" too, so the longest one that exists is meant.
        cuts = [match.start() for match in re.finditer(r"(?=::)|\Z", text)]
        cut = max((cut for cut in cuts if os.access(text[:cut], os.F_OK)), default=cuts[0])
        settings: dict[str, Any] = {"path": Path(text[:cut])}
        for item in re.findall(r'(?:"[^"]*"|[^,])+', text[cut + 2 :]):
            key, value = item.split("=", 1) if re.match(r"\s*\w+=", item) else ("use", item)
            key, value = key.strip(), re.sub(r'^"(.*)"$', r"\1", value.strip())
            if key in ("use", "skip", "unknown", "value"):
                settings.setdefault(key, []).append(value)
            elif settings.setdefault(key, value) != value:
                raise InputError(f"{text}: {key}= is given twice.")
        try:
            return msgspec.convert(settings, FileSpec)
        except msgspec.ValidationError as error:
            keys = ", ".join(FileSpec.__struct_fields__[1:])
            raise InputError(f"{text}: {str(error).replace('$.', '')}. The settings are {keys}.") from error

    def files(self) -> list[Path]:
        """The file itself, or the Parquet shards below a folder, with part-2 before part-10."""
        found = self.path.rglob("[!._]*.parquet") if self.path.is_dir() else [self.path]
        return sorted(found, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)))


def each_file(files: File | Sequence[File] | None) -> list[File]:
    """For an option that may be repeated."""
    return [] if not files else [files] if isinstance(files, str | os.PathLike) else list(files)
