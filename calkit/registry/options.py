"""A plugin's options are its factory's typed keyword arguments. This reads them, from text or from Python."""

import enum
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from calkit.errors import InputError, suggest

Count = Annotated[int, msgspec.Meta(ge=1, le=10**9)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]
NonNegative = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
Rate = Annotated[float, msgspec.Meta(ge=0, lt=1)]
Width = Annotated[int, msgspec.Meta(ge=1, le=4096)]
Depth = Annotated[int, msgspec.Meta(ge=1, le=64)]
Seed = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]

REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True)
class Option:
    name: str
    type: Any
    default: Any

    @property
    def type_name(self) -> str:
        return _type_name(self.type)

    def convert(self, value: Any, owner: str) -> Any:
        errors = []
        for reading in _readings(value, self.type):
            try:
                return msgspec.convert(reading, self.type, strict=False)
            except (msgspec.ValidationError, TypeError) as error:
                errors.append((reading, str(error)))
        # The reading that got furthest is the one whose error points into a list.
        reading, cause = max(errors, key=lambda error: "$[" in error[1])
        choices = _choices(self.type)
        wrong = [
            each for each in (reading if isinstance(reading, list) else [reading]) if each not in choices
        ]
        raise InputError(
            f"The option {self.name} of {owner} takes {self.type_name}, but it is {value!r}: {cause}."
            + (suggest(wrong[0], choices) if wrong else "")
        )


class _Written(str):
    """A value from a SPEC, where brackets and `none` are syntax. Other strings are first taken literally."""


def unwrapped(factory: Any) -> Any:
    return unwrapped(factory.func) if isinstance(factory, functools.partial) else factory


def options_of(factory: Callable[..., Any], supplied: int) -> dict[str, Option]:
    """The keyword arguments after the `supplied` ones that calkit itself passes."""
    return {
        parameter.name: Option(parameter.name, _type_of(parameter, unwrapped(factory)), parameter.default)
        for parameter in list(inspect.signature(factory).parameters.values())[supplied:]
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    }


def _type_of(parameter: inspect.Parameter, factory: Any) -> Any:
    if parameter.annotation is parameter.empty:
        return type(parameter.default) if type(parameter.default) in (bool, int, float, str) else Any
    if not isinstance(parameter.annotation, str):
        return parameter.annotation
    # A postponed annotation. Only the options' are resolved: the others may name imports made for mypy alone.
    owners = [c for c in getattr(factory, "__mro__", ()) if parameter.name in inspect.get_annotations(c)]
    function = inspect.unwrap(factory.__init__ if isinstance(factory, type) else factory)  # type: ignore[misc]
    return eval(
        parameter.annotation, vars(sys.modules[owners[0].__module__]) if owners else function.__globals__
    )


def validated(given: Mapping[str, Any], options: Mapping[str, Option], owner: str) -> dict[str, Any]:
    if unknown := given.keys() - options.keys():
        name = min(unknown)
        listing = f" Its options are: {', '.join(options)}." if options else " It takes none."
        raise InputError(f"{owner} has no option {name!r}.{suggest(name, options)}{listing}")
    return {name: options[name].convert(value, owner) for name, value in given.items()}


def parse_spec(spec: str) -> tuple[str, dict[str, str]]:
    """`name` or `name:key=value,key=value`. A list, or a value that has commas, goes in square brackets."""
    if not isinstance(spec, str):
        raise InputError(f"Expected a name such as 'ts' or 'gets:k=1', but got {spec!r}.")
    name, _, rest = spec.partition(":")
    options: dict[str, str] = {}
    for item in _split(rest):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals or not key:
            raise InputError(f"In {spec!r}, {item!r} is not key=value. Write a list as key=[a,b].")
        if key in options:
            raise InputError(f"{spec!r} sets {key} twice.")
        options[key] = _Written(value)
    return name.strip(), options


def as_written(value: Any) -> str:
    """An option's value as a SPEC has it."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(as_written, value))}]"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    text = str(value.value if isinstance(value, enum.Enum) else value)
    return f"[{text}]" if ":" in text else text


def _split(text: str) -> list[str]:
    """Cuts at the commas outside brackets."""
    items, depth = [""], 0
    for character in text:
        depth += (character == "[") - (character == "]")
        if depth < 0:
            break
        if character == "," and not depth:
            items.append("")
        else:
            items[-1] += character
    if depth:
        raise InputError(f"The brackets in {text!r} do not match.")
    return [item.strip() for item in items if item.strip()]


def _unbracketed(text: str) -> str:
    return text[1:-1] if text.startswith("[") and text.endswith("]") else text[:]


def _literal(text: str) -> Any:
    """What the text stands for when no type says otherwise."""
    if text != _unbracketed(text):
        return [_literal(item) for item in _split(_unbracketed(text))]
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return {"none": None, "true": True, "false": False}.get(text.lower(), text[:])


def _readings(value: Any, wanted: Any) -> Iterator[Any]:
    """What a value may stand for; the option's type picks the first that fits."""
    if not isinstance(value, _Written):
        yield value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, str):
        return
    if wanted is Any or value.lower() == "none":
        yield _literal(value)
    yield _unbracketed(value)
    yield [_unbracketed(item) for item in _split(_unbracketed(value))]
    yield _literal(value)
    yield [_literal(value)]


def _choices(annotation: Any) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return [str(choice) for choice in typing.get_args(annotation)]
    if isinstance(annotation, enum.EnumType):
        return [str(member.value) for member in annotation]  # type: ignore[var-annotated]
    return [choice for part in typing.get_args(annotation) for choice in _choices(part)]


def _type_name(annotation: Any) -> str:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return _type_name(parts[0])
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_type_name, parts))
    if parts and isinstance(origin, type) and issubclass(origin, Sequence):
        return f"list of {_type_name(parts[0])}"
    name = "none" if annotation is type(None) else getattr(annotation, "__name__", str(annotation))
    return " or ".join(_choices(annotation)) or name
