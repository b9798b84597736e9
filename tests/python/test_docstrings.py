"""What help() shows of a public call or class explains each of its arguments and keywords."""

import inspect
import pydoc
import re
import typing

import pytest
from typing_extensions import is_typeddict

import shardkeep as sk
from shardkeep import compat


def public_callables():
    found = {name: getattr(sk, name) for name in sk.__all__ if callable(getattr(sk, name))}
    for name, owner in list(found.items()):
        for member in vars(owner) if inspect.isclass(owner) else ():
            if not member.startswith("_") and inspect.isroutine(getattr(owner, member)):
                found[f"{name}.{member}"] = getattr(owner, member)
    # The names that `compat` only forwards are torch's own.
    own = {name: vars(compat).get(name) for name in compat.__all__}
    return found | {f"compat.{name}": thing for name, thing in own.items() if callable(thing)}


PUBLIC = public_callables()


def keywords_of(thing):
    """Maps each name that a caller may pass to whether it may be left out."""
    if is_typeddict(thing):
        return dict.fromkeys(thing.__annotations__, True)
    # Programs do not make these themselves.
    if thing is sk.SaveHandle or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return {}
    keywords = {}
    for name, parameter in inspect.signature(thing).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            keywords |= keywords_of(*typing.get_args(parameter.annotation))
        elif name != "self":
            keywords[name] = parameter.default is not parameter.empty
    return keywords


@pytest.mark.parametrize("name", PUBLIC)
def test_help_explains_every_keyword(name):
    thing = PUBLIC[name]
    assert thing.__doc__
    # The signature names the parameters too, so only an entry such as "path: ..." counts.
    entries = re.findall(r"^ {4}(\w[\w, ]*?)( \(default [^:]*\))?: \S", inspect.getdoc(thing), re.M)
    has_default = {key: bool(default) for keys, default in entries for key in keys.split(", ")}
    shown = pydoc.render_doc(thing, renderer=pydoc.plaintext)
    for keyword, is_optional in keywords_of(thing).items():
        assert has_default.get(keyword) == is_optional, keyword
        assert re.search(rf"\b{keyword}\b", shown)


@pytest.mark.parametrize("name", [name for name in PUBLIC if inspect.isfunction(PUBLIC[name])])
def test_help_states_the_defaults_of_the_signature(name):
    text = inspect.getdoc(PUBLIC[name])
    for keyword, parameter in inspect.signature(PUBLIC[name]).parameters.items():
        if parameter.default is not parameter.empty:
            default = repr(parameter.default).replace("'", '"')
            assert f"{keyword} (default {default}): " in text


def test_help_names_no_keyword_that_a_call_refuses():
    assert "group (default" in sk.load.__doc__
    assert "group (default" not in sk.read.__doc__
    assert "threads (default" not in sk.Checkpointer.resume.__doc__
    assert sk.Checkpointer.resume.__doc__.count("allow_pickle (default") == 1
