"""Hashes of a user's objects, so that an edited scheme or model never gets an old run's answer."""

import dataclasses
import functools
import hashlib
import inspect
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxsgd.data.dataset import fingerprint as hash_arrays

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...), np.generic)
_LIBRARIES = ("jax", "jaxlib", "jaxsgd", "flax", "optax", "numpy", "scipy")
_SPECIAL_METHODS = ("__call__", "__init__", "__post_init__")
_INSTALLED = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))


def fingerprint(value: Any, containers: bool = True) -> str:
    """Covers the value's data, its code, and the user's code and constants that this refers to.

    Comments, docstrings, line numbers and file names are left out. Libraries count by name.
    Without `containers`, so are the contents of the lists, dicts and sets that the code refers to.
    """
    owner = _package(value if inspect.isroutine(value) or inspect.isclass(value) else type(value))
    parts = list(_Walk(owner, containers).parts(value))
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


def _package(value: Any) -> str:
    name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    return (name or "").partition(".")[0]


class _Walk:
    def __init__(self, owner: str, containers: bool) -> None:
        self._owner, self._ignored = owner, () if containers else (list, dict, set)
        self._seen: dict[int, Any] = {}

    def parts(self, value: Any) -> Iterator[str]:
        if isinstance(value, _PLAIN):
            yield repr(value)
        elif isinstance(value, jax.Array | np.ndarray):
            is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
            yield hash_arrays(np.atleast_1d(jax.random.key_data(value) if is_key else value))
        elif isinstance(value, set | frozenset):
            yield from sorted(repr(list(self.parts(item))) for item in value)
        elif isinstance(value, tuple) or id(value) not in self._seen:
            self._seen[id(value)] = value  # held, so that its id is not used again
            yield "("
            for child in self._children(value):
                yield from self.parts(child)
            yield ")"

    def _children(self, value: Any) -> list[Any]:
        if isinstance(value, Mapping):
            return list(value.items())
        if isinstance(value, tuple | list):
            return list(value)
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, property):
            return [value.fget]
        if inspect.ismethod(value):
            return [value.__self__, value.__func__]
        if inspect.ismodule(value):
            return [value.__name__]
        if inspect.isclass(value):
            return self._class(value)
        if callable(value) and hasattr(value, "__wrapped__"):
            return [value.__wrapped__]
        if inspect.isfunction(value):
            return self._function(value)
        if inspect.isroutine(value) or isinstance(value, np.dtype | np.ufunc):
            return [getattr(value, "__name__", None) or str(value)]
        if dataclasses.is_dataclass(value):
            fields = [f.name for f in dataclasses.fields(value) if f.name != "parent"]
            return [type(value), *(getattr(value, name, None) for name in fields)]
        if _package(type(value)) in sys.stdlib_module_names - {"types"}:
            return [type(value)]  # loggers, files and locks change with use
        attributes = getattr(value, "__dict__", {})
        return [type(value), {k: v for k, v in attributes.items() if not k.startswith("__")}]

    def _class(self, cls: type) -> list[Any]:
        if not self._is_users(cls):
            return [cls.__qualname__]
        members = {
            name: getattr(member, "func", member) if hasattr(member, "attrname") else member
            for name, member in vars(cls).items()
            if not name.startswith(("__", "_abc_", "_parent_")) or name in _SPECIAL_METHODS
        }
        return [cls.__name__, members, cls.__bases__]

    def _function(self, function: types.FunctionType) -> list[Any]:
        cells = [cell for cell in function.__closure__ or () if cell != types.CellType()]
        captured = [cell.cell_contents for cell in cells]
        if not self._is_users(function):
            return [function.__qualname__, captured]
        codes = list(_nested(function.__code__))
        names = [name for code in codes for name in code.co_names]
        used = [function.__globals__[name] for name in names if name in function.__globals__]
        modules = [x for x in (*used, *captured) if inspect.ismodule(x) and self._is_users(x)]
        used += [vars(m)[name] for m in modules for name in names if name in vars(m)]
        used, captured = (
            [x for x in xs if not isinstance(x, self._ignored)] for xs in (used, captured)
        )
        constants = [
            constant
            for code in codes
            for constant in code.co_consts
            if not inspect.iscode(constant) and not (constant and constant is function.__doc__)
        ]
        defaults = (function.__defaults__, function.__kwdefaults__)
        return [[code.co_code for code in codes], constants, names, used, captured, defaults]

    def _is_users(self, value: Any) -> bool:
        package = _package(value)
        if package in _LIBRARIES or package in sys.stdlib_module_names - {"__main__"}:
            return False
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return package in (self._owner, "__main__") or not file.startswith(_INSTALLED)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if inspect.iscode(constant):
            yield from _nested(constant)
