"""Checksums of Python functions, from their code and the values that they refer to.

They stand in for the digests of a traced program where there is none to compare, as for a callback.
Equal checksums mean the same code and constants, whichever process built the function. By default,
what lies in an installed package's objects is not seen, apart from the arrays of a pytree.
"""

import collections
import contextlib
import dis
import enum
import functools
import inspect
import itertools
import numbers
import os
import sys
import sysconfig
import types
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxtrain.core.pytrees import checksum

_LIBRARY_FOLDERS = sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]) + os.sep
_MOST_ENTRIES = 10_000  # that are read of one container
_Parts: TypeAlias = list[tuple[str, Any]]  # each with its name, if it is a variable or attribute


class Contents(NamedTuple):
    """What some functions are made of.

    Attributes:
        checksums: One for each function and each of its variables, by a path of names.
        words: The names and the strings that the functions use, and the names of those of
            jaxtrain's classes that they refer to.
    """

    checksums: dict[str, int]
    words: set[str]


def contents_of(roots: Mapping[str, Any], *, with_settings: bool = False) -> Contents:
    """Follow these values, and all that they refer to.

    ``with_settings`` adds the numbers in an installed package's objects. Those may be counters, so
    only checksums that are taken at the same time can then be compared.
    """
    contents, seen = Contents({}, set()), dict[tuple[int, int], Any]()
    todo = collections.deque((path, "", root) for path, root in roots.items())
    while todo:
        path, name, value = todo.popleft()
        text, parts = _opened(value, contents.words, is_variable=bool(name))
        if with_settings and (settings := _settings(value, contents.words)):
            parts = [*parts, ("settings", settings)]
        entry = path.partition("*")[0]  # all that is in a container has the container's entry
        contents.checksums[entry] = zlib.crc32(
            ascii(text).encode(), contents.checksums.get(entry, 0)
        )
        if parts and (mark := (id(value), len(contents.words))) not in seen:
            seen[mark] = value
            for name, part in parts:  # functions first, since they say which attributes are read
                add = todo.appendleft if inspect.isroutine(part) else todo.append
                add((f"{path}/{name}" if name else f"{entry}*", name, part))
    return contents


def _opened(value: Any, words: set[str], is_variable: bool) -> tuple[Any, _Parts]:
    """Return what describes a value itself, and the values that it holds."""
    if isinstance(value, numbers.Real | np.bool_):
        return str(value).removesuffix(".0"), []  # 2 is the same setting as 2.0
    if isinstance(value, str | bytes | complex | range | slice | enum.Enum | None):
        words.update([value] if is_variable and isinstance(value, str) else [])
        return value, []
    if isinstance(value, np.ndarray | jax.Array):
        is_plain = getattr(value.dtype, "kind", "") not in ("O", "T")
        is_readable = is_plain and not getattr(value, "is_deleted", bool)()
        return (value.shape, is_readable and checksum(value)), []
    if isinstance(value, types.FunctionType):
        return _function(value, words)
    if isinstance(value, types.MethodType):
        return "method", [("method", value.__func__), ("self", value.__self__)]
    if isinstance(value, functools.partial):
        return "partial", [("func", value.func), ("args", value.args), *value.keywords.items()]
    if isinstance(value, dict):
        named = [(key, value[key]) for key in value if is_variable and key in words]
        return "dict", named or _unnamed(value.items())
    if isinstance(value, list | tuple | set | frozenset):
        return len(value), _unnamed(value if hasattr(value, "index") else sorted(value, key=repr))
    return _object(value, words)


def _function(function: types.FunctionType, words: set[str]) -> tuple[Any, _Parts]:
    """Return a function's code and variables, but not the globals of an installed package."""
    code = function.__code__
    cells = function.__closure__ or ()
    parts: _Parts = [("defaults", (function.__defaults__, function.__kwdefaults__))]
    for name, cell in zip(code.co_freevars, cells, strict=True):
        with contextlib.suppress(ValueError):  # it has not been assigned yet
            parts.append((name, cell.cell_contents))
    steps = list(_instructions(code))
    text = [(name, sorted(map(repr, a)) if isinstance(a, frozenset) else a) for name, a in steps]
    if _is_installed(code.co_filename):
        return text, parts
    named = (a for name, a in steps if not name.endswith(("DEREF", "CLOSURE", "CELL")))
    words.update(argument for argument in named if isinstance(argument, str))
    used = [argument for name, argument in steps if name == "LOAD_GLOBAL"]
    scope = function.__globals__
    return text, parts + [(name, scope[name]) for name in dict.fromkeys(used) if name in scope]


def _instructions(code: types.CodeType) -> Iterator[tuple[str, Any]]:
    """Yield each operation with its argument, also those of the functions defined within."""
    for each in dis.get_instructions(code):
        argument = code.co_consts[each.arg or 0] if each.opcode in dis.hasconst else each.argval
        if isinstance(argument, types.CodeType):
            yield from _instructions(argument)
        else:  # the names of local variables do not matter
            yield each.opname, each.arg if "FAST" in each.opname else argument


def _object(value: Any, words: set[str]) -> tuple[Any, _Parts]:
    """Of a user's object, class or module, take the attributes that the code names, or else all."""
    kind = value if isinstance(value, type | types.ModuleType) else type(value)
    module, own = getattr(kind, "__module__", kind.__name__), getattr(value, "__dict__", {})
    if wrapped := own.get("__wrapped__"):
        return "wrapper", [("wrapped", wrapped)]
    words.update([kind.__name__] if module.startswith("jaxtrain.") else [])
    if kind is not value and module.startswith("jaxtrain."):
        return kind.__name__, _unnamed(own.values())
    parts: _Parts = []
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    if (module != "builtins" and not _is_installed(path)) or kind.__name__.endswith("Namespace"):
        for name in sorted({*words, "__call__"}):
            part = inspect.getattr_static(value, name, None)
            if inspect.isfunction(part) and name not in own:
                part = types.MethodType(part, value)
            parts += [] if part is None else [(name, part)]
        parts = parts or ([] if kind is value else list(own.items()))
    leaves = [leaf for leaf in jax.tree.leaves(value) if isinstance(leaf, np.ndarray | jax.Array)]
    return kind.__name__, parts + _unnamed(leaves)


def _settings(value: Any, words: set[str]) -> dict[str, Any]:
    """What an installed package's object was built with, as a Keras loss or a config is."""
    kind = type(value)
    path = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    if "-packages" not in path or path.startswith(_LIBRARY_FOLDERS[1]) or hasattr(kind, "shape"):
        return {}
    names = *getattr(value, "__dict__", ()), *getattr(kind, "__slots__", ())
    own = {name: getattr(value, name, None) for name in names}
    held = (pair for each in (own, *own.values()) if type(each) is dict for pair in each.items())
    public = ((k, v) for k, v in held if isinstance(k, str) and not k.startswith("_"))
    return {k: v for k, v in public if k in words or isinstance(v, numbers.Real)}


def _unnamed(values: Any) -> _Parts:
    return [("", value) for value in itertools.islice(values, _MOST_ENTRIES)]


def _is_installed(path: str) -> bool:
    return "-packages" in path or path.startswith(_LIBRARY_FOLDERS)
