"""Compares an engine's names and signatures with those that a plugin was written for."""

import dis
import importlib
import inspect
from collections.abc import Iterable
from inspect import Parameter
from typing import Any

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def mismatches(relies_on: Iterable[str]) -> list[str]:
    """A phrase for each of these that does not hold.

    "module:Name" or "module:Class.name" must exist. A field, or an attribute that a method sets, counts.
    "module:Class.method(first, second, keyword=)" must also take that call, with `self` left out.
    """
    return list(dict.fromkeys(filter(None, map(_mismatch, relies_on))))


def override_mismatches(ours: type) -> list[str]:
    """A phrase for each method that the engine's base classes require of `ours`, or would call in vain."""
    found = []
    package = ours.__module__.partition(".")[0]
    bases = [base for base in ours.__mro__[:-1] if base.__module__.partition(".")[0] != package]
    for name in dir(ours):
        base = next((base for base in bases if name in vars(base)), None)
        if base is None or name.startswith("__"):
            continue
        theirs, own = getattr(base, name), getattr(ours, name)
        if name in getattr(ours, "__abstractmethods__", ()):
            found.append(f"{base.__name__}.{name} must be implemented")
        elif inspect.isroutine(theirs) and inspect.isroutine(own):
            parameters = inspect.signature(theirs).parameters.values()
            positional = [one.name for one in parameters if one.kind in _POSITIONAL]
            keywords = [one.name for one in parameters if one.kind == Parameter.KEYWORD_ONLY]
            if not _binds(own, positional, keywords):
                found.append(f"{base.__name__}.{name} takes {_shown(theirs)}, not {_shown(own)}")
    return found


def _mismatch(entry: str) -> str | None:
    target, called, arguments = entry.removesuffix(")").partition("(")
    module, _, path = target.partition(":")
    try:
        value: Any = importlib.import_module(module)
    except ImportError as error:
        return f"{module} cannot be imported ({error})"
    shown, owner = module, None
    for name in path.split("."):
        shown, owner = f"{shown}.{name}", value
        if not hasattr(owner, name):
            return None if _instances_have(owner, name) else f"{shown} is missing"
        value = getattr(owner, name)
    if not called:
        return None
    if not callable(value):
        return f"{shown} cannot be called"
    names = arguments.replace(",", " ").split()
    positional = [name for name in names if not name.endswith("=")]
    keywords = [name.removesuffix("=") for name in names if name.endswith("=")]
    is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod | classmethod)
    if inspect.isclass(owner) and inspect.isroutine(value) and not is_static:
        positional.insert(0, "self")
    # Arguments in another order would bind too, so their names must agree.
    theirs = [one.name for one in inspect.signature(value).parameters.values() if one.kind in _POSITIONAL]
    if _binds(value, positional, keywords) and all(map(str.__eq__, theirs, positional)):
        return None
    return f"{shown} takes {_shown(value)}, not ({arguments})"


def _instances_have(owner: object, name: str) -> bool:
    for base in getattr(owner, "__mro__", ()):
        if name in inspect.get_annotations(base):
            return True
        for method in filter(inspect.isfunction, vars(base).values()):
            steps = dis.get_instructions(inspect.unwrap(method))
            if any(step.opname == "STORE_ATTR" and step.argval == name for step in steps):
                return True
    return False


def _binds(function: Any, positional: list[str], keywords: list[str]) -> bool:
    try:
        inspect.signature(function).bind(*positional, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _shown(function: Any) -> str:
    """A signature without its annotations."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([one.replace(annotation=Parameter.empty) for one in parameters]))
