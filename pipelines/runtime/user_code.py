"""A fingerprint of a user's source or function: its own code, and the values that the code refers to.

A pickle will not do. It names an imported class without its code, and gives a script's class a random id.
Libraries count by name and version only. What the code reads from files or the network is not seen.
"""

import contextlib
import copyreg
import dis
import functools
import hashlib
import importlib
import importlib.util
import itertools
import os
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardmill.schemas.config import DataConfig

_PLAIN = (str, int, float, complex, bool, type(None), type(...))


def code_fingerprint_of(source: object) -> str:
    return walk_code(source, own_package=type(source).__module__.partition(".")[0])[0]


def walk_code(source: object, own_package: str) -> tuple[str, set[str]]:
    """Its fingerprint, and the names of the user's modules that it refers to."""
    walk = _Walk(own_package)
    digest, pending = hashlib.sha256(), [source]
    seen: dict[int, tuple[int, object]] = {}  # It holds each value, so that no id is used twice.
    while pending:
        value = pending.pop()
        if type(value) in _PLAIN:
            digest.update(f"{value:x};".encode() if type(value) is int else f"{value!a};".encode())
        elif isinstance(value, bytes | bytearray):
            digest.update(b"%d:" % len(value))
            digest.update(value)
        elif id(value) in seen:
            digest.update(b"again %d;" % seen[id(value)][0])
        else:
            if type(value) not in (tuple, frozenset):  # Whether equal constants are one object is chance.
                seen[id(value)] = (len(seen), value)
            parts = list(walk.parts_of(value))
            digest.update(f"{type(value).__name__} {len(parts)};".encode())
            pending += reversed(parts)
    return digest.hexdigest()[:32], walk.modules


def is_ours_or_pythons(package: str) -> bool:
    return package == "shardmill" or package in sys.stdlib_module_names


def is_in_library(place: str) -> bool:
    path = Path(os.path.realpath(place))
    return str(path).startswith(_library_folders()) or "site-packages" in path.parts


@functools.cache
def _library_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths["stdlib"], paths["purelib"], paths["platlib"], *site.getsitepackages()]
    return tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)


class _Walk:
    def __init__(self, own_package: str) -> None:
        """The source's own package is the user's even where it is installed among the libraries."""
        self._own_package = own_package
        self._is_users = functools.cache(self._look_up_owner)
        self._hash_file = functools.cache(_hash_module_file)
        self.modules: set[str] = set()

    def _module_file(self, module: str | None) -> bytes | None:
        if module:
            self.modules.add(module)
        return self._hash_file(module)

    def parts_of(self, value: Any) -> Iterator[object]:
        """What stands for `value`."""
        if isinstance(value, types.FunctionType | type) and not self._is_users(_home_of(value)):
            yield from (value.__module__, value.__qualname__, _version_of(value.__module__))
            if isinstance(value, types.FunctionType):  # It may be a decorator's, around the user's.
                yield [cell for cell in _closure(value) if callable(cell)]
        elif isinstance(value, types.FunctionType):
            yield from self._function(value)
        elif isinstance(value, type):
            yield from (value.__qualname__, value.__bases__, self._module_file(value.__module__))
            yield {name: each for name, each in vars(value).items() if _is_authored(name, each)}
        elif isinstance(value, types.ModuleType):
            name = value.__name__
            yield from (name, self._module_file(name) if self._is_users(name) else _version_of(name))
        else:
            yield from _parts_of_data(value)

    def _function(self, function: types.FunctionType) -> Iterator[object]:
        closure = _closure(function)
        yield from (function.__code__, function.__defaults__, function.__kwdefaults__, closure)
        yield self._module_file(_home_of(function))
        codes = list(_codes(function.__code__))
        names = sorted({name for code in codes for name in code.co_names})
        used = {name: function.__globals__[name] for name in names if name in function.__globals__}
        yield used
        # Whatever of the user's modules the function names, as in `helpers.text.keep`.
        package = function.__globals__.get("__package__")
        modules = [
            *used.values(),
            *closure,
            *(each for code in codes for each in self._imports(code, package)),
        ]
        done = set()
        for module in modules:
            if (
                isinstance(module, types.ModuleType)
                and module not in done
                and self._is_users(module.__name__)
            ):
                done.add(module)
                named = {name: vars(module)[name] for name in names if name in vars(module)}
                modules += named.values()
                yield from (module, named)

    def _imports(self, code: types.CodeType, package: str | None) -> Iterator[types.ModuleType]:
        """The user's modules that are imported inside a function, and so perhaps only by the workers."""
        constants: list[Any] = [0, None]
        for step in dis.get_instructions(code):
            if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
                constants.append(step.argval)
            elif step.opname == "IMPORT_NAME":
                level, wanted = constants[-2:]
                for below in ("", *(f".{each}" for each in wanted or ())):
                    # An import that fails is the worker's to report, if it gets that far.
                    with contextlib.suppress(Exception):
                        name = importlib.util.resolve_name("." * level + step.argval, package) + below
                        if self._is_users(name):
                            yield importlib.import_module(name)
                            yield sys.modules[name.partition(".")[0]]

    def _look_up_owner(self, module: str | None) -> bool:
        package = (module or "__main__").partition(".")[0]
        if is_ours_or_pythons(package):
            return False
        if package == self._own_package:
            return True
        try:
            spec = importlib.util.find_spec(package)
        except (ValueError, ImportError):  # A script, or a module that was made by hand.
            return True
        places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
        return not any(map(is_in_library, filter(None, places)))


def _home_of(value: types.FunctionType | type) -> str | None:
    """The module whose code it is. None for code that was given to `exec`."""
    if isinstance(value, types.FunctionType):
        return value.__globals__.get("__name__")  # A decorator sets `__module__` to that of what it wraps.
    has_python = any(isinstance(each, types.FunctionType) for each in vars(value).values())
    return None if value.__module__ == "builtins" and has_python else value.__module__


def _hash_module_file(module: str | None) -> bytes | None:
    """Workers import a module anew, so its file counts too. A script's code travels as it is."""
    path = getattr(sys.modules.get(module or ""), "__file__", None)
    if module == "__main__" or not path or not os.path.isfile(path):
        return None
    return hashlib.sha256(Path(path).read_bytes()).digest()


def _parts_of_data(value: Any) -> Iterator[object]:
    if type(value) in (list, tuple):
        yield from value
    elif type(value) in (dict, types.MappingProxyType):
        yield from (each for pair in value.items() for each in pair)
    elif isinstance(value, set | frozenset):  # Its order differs from one process to the next.
        yield from sorted(value, key=repr)
    elif isinstance(value, types.CodeType):
        yield from (value.co_code, value.co_consts, value.co_names, value.co_exceptiontable)
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, functools.cached_property):
        yield value.func
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper):
        yield value.__wrapped__
    elif hasattr(type(value), "_fingerprinted_parts"):  # A built-in source.
        yield from value._fingerprinted_parts()
    elif isinstance(value, DataConfig):  # From `output_dir` on, its fields change no document.
        yield list(itertools.takewhile(lambda field: field[0] != "output_dir", value))
    elif value is not os.environ:
        yield type(value)
        # What cannot be pickled, such as a lock, counts by its type alone.
        with contextlib.suppress(Exception):
            reduce = copyreg.dispatch_table.get(type(value))
            reduced = reduce(value) if reduce else value.__reduce_ex__(4)
            yield from (list(each) if isinstance(each, Iterator) else each for each in reduced)


def _is_authored(name: str, value: object) -> bool:
    """Python and libraries add attributes to a class, some of them only once it is used."""
    is_added = name.startswith(("__", "_abc_")) or isinstance(value, types.MemberDescriptorType)
    return not is_added or isinstance(value, types.FunctionType | staticmethod | classmethod)


def _closure(function: types.FunctionType) -> list[object]:
    values = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It has no value yet.
            values.append(cell.cell_contents)
    return values


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _version_of(module: str | None) -> str:
    return str(getattr(sys.modules.get((module or "").partition(".")[0]), "__version__", ""))
