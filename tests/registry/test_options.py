import enum
import functools
from typing import Literal

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import calkit
from calkit.registry.options import options_of, parse_spec, validated


class Colour(enum.StrEnum):
    red = "red"
    green = "green"


def factory(
    *,
    count: calkit.Count = 1,
    rate: calkit.Rate = 0.5,
    real: float = 0.0,
    flag: bool = False,
    text: str = "",
    maybe: str | None = None,
    mode: Literal["mean", "median"] = "mean",
    modes: tuple[Literal["mean", "median"], ...] = (),
    colour: Colour = Colour.red,
    names: tuple[str, ...] = (),
    reals: list[float] | None = None,
    table: list[list[int]] | None = None,
    untyped=3,
    free=None,
): ...


OPTIONS = options_of(factory, 0)


def read(spec, **keywords):
    return validated(parse_spec(spec)[1] | keywords, OPTIONS, "the thing")


def written(value):
    return f"[{','.join(map(written, value))}]" if isinstance(value, list) else str(value)


words = st.text("abcxyz_+.019", min_size=1, max_size=5)
nested = st.recursive(words, lambda inner: st.lists(inner, max_size=3), max_leaves=6)


@given(words, st.dictionaries(words, nested, max_size=4), st.sampled_from(["", " "]))
def test_a_spec_gives_back_what_was_written(name, options, gap):
    items = [f"{gap}{key}{gap}={gap}{written(value)}{gap}" for key, value in options.items()]
    assert parse_spec(f"{name}:{','.join(items)}") == (name, {k: written(v) for k, v in options.items()})


@given(st.sampled_from(sorted(OPTIONS)), st.text("[],=: a1.-e", max_size=8))
def test_any_text_is_read_or_refused_with_a_message(name, text):
    try:
        assert name in read(f"x:{name}={text}")
    except calkit.InputError as error:
        assert name in str(error)


@given(
    st.fixed_dictionaries(
        {
            "count": st.integers(1, 10**9),
            "real": st.floats(allow_nan=False, allow_infinity=False),
            "flag": st.booleans(),
            "reals": st.lists(st.floats(-1e9, 1e9), max_size=3),
            "table": st.lists(st.lists(st.integers(-9, 9), min_size=1, max_size=2), max_size=2),
        }
    )
)
def test_values_are_the_same_from_a_spec_and_from_python(values):
    spec = "x:" + ",".join(f"{name}={written(value)}" for name, value in values.items())
    assert read(spec) == read("x", **values) == values


@pytest.mark.parametrize(
    ("item", "value"),
    [
        ("rate=.25", 0.25),
        ("real=1e-3", 0.001),
        ("real=2", 2.0),
        ("text=007", "007"),
        ("text=.5", ".5"),
        ("text=none", "none"),
        ("text=[focal:gamma=2,multilabel=true]", "focal:gamma=2,multilabel=true"),
        ("maybe=None", None),
        ("colour=green", Colour.green),
        ("names=one", ("one",)),
        ("names=[]", ()),
        ("names=[a:x=1,[b:x=1,y=2]]", ("a:x=1", "b:x=1,y=2")),
        ("reals=[.5,-1]", [0.5, -1.0]),
        ("reals=.5", [0.5]),
        ("untyped=4", 4),
        ("free=[1,2.5,true,word]", [1, 2.5, True, "word"]),
    ],
)
def test_the_type_decides_what_text_means(item, value):
    (result,) = read(f"x:{item}").values()
    assert result == value and type(result) is type(value)


def test_strings_and_arrays_from_python_are_taken_as_they_are():
    options = read("x", text="[a] and [b]", maybe="none", count=np.int64(3), reals=torch.tensor([0.5]))
    assert options == {"text": "[a] and [b]", "maybe": "none", "count": 3, "reals": [0.5]}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("x:cuont=2", "no option 'cuont'. Did you mean 'count'?"),
        ("x:count=0", "count of the thing takes int, but it is '0'.*>= 1"),
        ("x:count=2.5", "takes int"),
        ("x:count=true", "takes int"),
        ("x:untyped=many", "takes int"),
        ("x:rate=1", "< 1"),
        ("x:rate=nan", "takes float"),
        ("x:mode=medain", "takes mean or median.*Did you mean 'median'?"),
        ("x:modes=[mean,medain]", "list of mean or median.*Did you mean 'median'?"),
        ("x:colour=gren", "takes red or green.*Did you mean 'green'?"),
        ("x:names=a,b", r"Write a list as key=\[a,b\]"),
        ("x:names=[a", "brackets"),
        ("x:count=1,count=2", "sets count twice"),
    ],
)
def test_a_bad_option_is_named(spec, message):
    with pytest.raises(calkit.InputError, match=message):
        read(spec)


def test_postponed_annotations_and_partials_keep_their_types(write):
    plugin = write(
        "later.py",
        """
        from __future__ import annotations
        import functools, typing, torch, calkit
        if typing.TYPE_CHECKING:
            from calkit import Shapes

        class Expert(torch.nn.Module):
            "Wide."
            def __init__(self, shapes: Shapes, *, hidden: calkit.Count = 2): ...

        class Method(calkit.IterativeCalibrator):
            share: calkit.Rate = 0.1

        @calkit.hookimpl
        def calkit_experts():
            return {"wide": functools.partial(Expert, hidden=64)}

        @calkit.hookimpl
        def calkit_calibrators():
            return {"method": Method}
        """,
    )
    registry = calkit.Registry([plugin])
    entry, options = registry.prepare("expert", "wide:hidden=3")
    assert (options, entry.options["hidden"].default, entry.summary) == ({"hidden": 3}, 64, "Wide.")
    assert isinstance(entry.factory, functools.partial)
    assert registry.calibrator("method:share=0.5,lr=1").share == 0.5
    assert registry.entry("calibrator", "method").summary == ""
    with pytest.raises(calkit.InputError, match="share"):
        registry.calibrator("method:share=2")


def test_keywords_beat_the_spec_and_the_spec_beats_the_preset():
    model = calkit.calibrator("gets:k=3,hidden=5,preset=paper/pubmed", hidden=7)
    assert (model.k, model.hidden, model.dropout) == (3, 7, 0.8)


def test_a_required_option_is_asked_for():
    with pytest.raises(calkit.InputError, match="needs the option prior"):
        calkit.loss("maxent")
