"""A plugin's options are its factory's typed keyword arguments. This reads them, from text or from Python."""

import inspect
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from calkit.errors import InputError, suggest

Count = Annotated[int, msgspec.Meta(ge=1, le=10**9)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]
NonNegative = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
Rate = Annotated[float, msgspec.Meta(ge=0, lt=1)]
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
        for reading in _readings(value):
            try:
                return msgspec.convert(reading, self.type, strict=False)
            except (msgspec.ValidationError, TypeError) as error:
                errors.append(str(error))
        hint = suggest(value, _choices(self.type)) if isinstance(value, str) else ""
        raise InputError(
            f"The option {self.name} of {owner} takes {self.type_name}, but it is {value!r}: {errors[0]}.{hint}"
        )


def options_of(factory: Callable[..., Any], supplied: int) -> dict[str, Option]:
    """The keyword arguments after the `supplied` ones that calkit itself passes."""
    parameters = list(inspect.signature(factory).parameters.values())[supplied:]
    function = factory.__init__ if isinstance(factory, type) else factory  # type: ignore[misc]
    annotations = {parameter.name: parameter.annotation for parameter in parameters}
    if any(isinstance(annotation, str) for annotation in annotations.values()):
        source = factory if hasattr(factory, "__dataclass_fields__") else function
        annotations |= typing.get_type_hints(source, include_extras=True)
    return {
        parameter.name: Option(
            parameter.name, _type_of(annotations[parameter.name], parameter.default), parameter.default
        )
        for parameter in parameters
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    }


def _type_of(annotation: Any, default: Any) -> Any:
    if annotation is not REQUIRED:
        return annotation
    return type(default) if type(default) in (bool, int, float, str) else Any


def validated(given: Mapping[str, Any], options: Mapping[str, Option], owner: str) -> dict[str, Any]:
    for name in given.keys() - options.keys():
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
        options[key] = value
    return name.strip(), options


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
    return text[1:-1] if text.startswith("[") and text.endswith("]") else text


def _readings(value: Any) -> Iterator[Any]:
    """What a value may stand for; the option's type picks the first that fits."""
    if not isinstance(value, str):
        yield value.tolist() if hasattr(value, "tolist") else value
        return
    if value.lower() == "none":
        yield None
    text = _unbracketed(value)
    yield f"0{text}" if text.startswith(".") and text[1:2].isdigit() else text
    yield [_unbracketed(item) for item in _split(text)]


def _choices(annotation: Any) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return [str(choice) for choice in typing.get_args(annotation)]
    return [choice for part in typing.get_args(annotation) for choice in _choices(part)]


def _type_name(annotation: Any) -> str:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is None:
        return "none" if annotation is type(None) else getattr(annotation, "__name__", str(annotation))
    if origin is Annotated:
        return _type_name(parts[0])
    if origin is typing.Literal:
        return " or ".join(_choices(annotation))
    if isinstance(origin, type) and issubclass(origin, typing.Sequence):
        return f"list of {_type_name(parts[0])}"
    return " or ".join(map(_type_name, parts))
