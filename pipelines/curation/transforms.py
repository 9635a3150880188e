"""The step of --transform: the user's own functions, which the launcher packs and the workers load."""

import functools
import importlib
import os
import pickle
import sys
import threading
import traceback
import uuid
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from shardmill.pipelines.runtime import user_modules
from shardmill.pipelines.runtime.user_code import (
    fingerprint_of_files,
    fingerprint_of_modules,
    pickle_with_imports,
)
from shardmill.pipelines.runtime.user_modules import Module, Modules
from shardmill.pipelines.storage.staged import StagedInput
from shardmill.schemas.errors import BuildError, ConfigError
from shardmill.schemas.fields import fields_in
from shardmill.schemas.files import Checksum
from shardmill.schemas.hashing import fingerprint_of
from shardmill.schemas.manifest import RecipeStep
from shardmill.schemas.records import WHOLE_RECORD, Fields, RecordStatus, Skip

Function = Callable[[dict[str, Any]], Any]

# Each transform of a Beam graph has a copy of the step.
_MOST_EMBEDDED_BYTES = 2**15
_loading = threading.Lock()
_loaded: dict[str, list[Function]] = {}
"""By `load_key`. In the launcher they are the very objects that the user gave."""


@dataclass(frozen=True)
class Transforms:
    recipe: list[RecipeStep]
    fingerprint: str
    """Of their code, which need not be all that decides their results."""
    load_key: str
    """New for each build, so that a worker that serves many runs the files anew, and what they read."""
    packed: bytes | StagedInput
    text_columns: Sequence[str]
    then: Sequence[str]
    """The columns that the later steps read."""

    @property
    def columns(self) -> Sequence[str]:
        return [*self.text_columns, WHOLE_RECORD]

    def __call__(self, fields: Fields) -> Fields | Skip:
        record: Any = fields[WHOLE_RECORD]
        if isinstance(record, Skip):
            return record
        for entry, function in zip(self.recipe, _loaded.get(self.load_key) or self._load(), strict=True):
            name = f"--transform {entry.value}"
            try:
                record = function(record)
            except MemoryError:
                raise
            except ImportError as error:  # It says nothing about the record, so it must not be skipped.
                raise _cannot_load(name, error) from None
            except (Exception, SystemExit) as error:
                return Skip(RecordStatus.TRANSFORM_ERROR, f"{name} raised {_describe(error)}", name)
            if record is None:
                return Skip(RecordStatus.TRANSFORM, step=name)
            if not isinstance(record, dict):
                cause = (
                    f"{name} returned a {type(record).__name__}; return a dict, or None to drop the record"
                )
                return Skip(RecordStatus.TRANSFORM_ERROR, cause, name)
        return fields_in(record, self.then)

    def _load(self) -> list[Function]:
        with _loading:
            if self.load_key not in _loaded:
                data = self.packed if isinstance(self.packed, bytes) else self.packed.read()
                modules, functions = pickle.loads(zlib.decompress(data))
                user_modules.install(modules)
                try:
                    _keep(self.load_key, [pickle.loads(each) for each in functions])
                except (Exception, SystemExit) as error:
                    raise _cannot_load("--transform", error) from None
            return _loaded[self.load_key]


def _keep(load_key: str, functions: list[Function]) -> None:
    """A function may hold a model, so a process that serves many builds keeps only the last few."""
    for oldest in list(_loaded)[:-3]:
        del _loaded[oldest]
    _loaded[load_key] = functions


def _cannot_load(name: str, error: BaseException) -> BuildError:
    return BuildError(
        f"a worker cannot load {name}: {_describe(error)}. Workers get your own Python files, but they need "
        "the same libraries installed, and any data files at the same paths"
    )


def _describe(error: BaseException) -> str:
    """With the last line that is not ours."""
    ours = (os.path.dirname(__file__), user_modules.__file__, os.path.dirname(importlib.__file__), "<")
    frames = [
        each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(ours)
    ]
    place = f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error!s:.300}{place}"


class _Named(NamedTuple):
    """It unpickles as the function, by importing it."""

    module: str
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _import, tuple(self)


def _import(module: str, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


class _Packed(NamedTuple):
    function: Function
    pickled: bytes
    label: str
    imports: set[str]


def pack_transforms(
    given: Sequence[str | Function], text_columns: Sequence[str], then: Sequence[str], location: str
) -> Transforms:
    """They are stored at `location` if they are too large to travel with each task."""
    modules: Modules = {}
    each = [
        _pack_named(one, modules) if isinstance(one, str) else _pack_callable(one, modules) for one in given
    ]
    sources = fingerprint_of_modules(modules) if modules else None
    recipe = [RecipeStep(step="transform", value=one.label, fingerprint=sources) for one in each]
    files = fingerprint_of_files(modules, (name for one in each for name in one.imports))
    fingerprint = fingerprint_of([files, [str(Checksum(one.pickled)) for one in each]])
    load_key = uuid.uuid4().hex
    _keep(load_key, [one.function for one in each])
    data = zlib.compress(pickle.dumps((modules, [one.pickled for one in each])), 1)
    packed = data if len(data) <= _MOST_EMBEDDED_BYTES else StagedInput.store(location, [data])
    return Transforms(recipe, fingerprint, load_key, packed, text_columns, then)


def _pack_named(given: str, modules: Modules) -> _Packed:
    where, _, name = given.rpartition(":")
    if not (where and all(part.isidentifier() for part in name.split("."))):
        raise ConfigError(f"--transform {given} names no function; write FILE.py:NAME or MODULE:NAME")
    if where.endswith(".py"):
        path = Path(where).expanduser().absolute()
        try:
            file = Module(str(path), path.read_bytes(), None)
        except OSError as error:
            raise ConfigError(f"--transform {given}: cannot read {path}: {error.strerror}") from None
        # Its own name might be a library's, or that of another transform's file.
        module, folders, where = (
            f"transform_{fingerprint_of(file.source.hex())}",
            [str(path.parent)],
            path.name,
        )
        modules[module] = file
        imports = user_modules.add_with_imports(modules, user_modules.imports_of(file.source, ""), folders)
    else:
        module, folders = where, [os.getcwd()]
        imports = user_modules.add_with_imports(modules, [module], folders)
    before = set(sys.modules)
    with user_modules.installed(modules, folders):
        try:
            function = _import(module, name)
        except (Exception, SystemExit) as error:
            cause = _describe(error).replace(f"module {module!r}", where)
            raise ConfigError(f"cannot load --transform {given}: {cause}") from None
        if not callable(function) or isinstance(function, type):
            raise ConfigError(f"--transform {given} is no function from a record's dict to a dict or None")
    # Those that it imported by computed names. They are forgotten, so that the next build finds them too.
    computed = sys.modules.keys() - before - modules.keys()
    user_modules.add_with_imports(modules, computed, folders)
    for each in computed & modules.keys():
        del sys.modules[each]
    return _Packed(function, pickle.dumps(_Named(module, name)), f"{where}:{name}", imports)


def _pack_callable(function: Function, modules: Modules) -> _Packed:
    named = function.func if isinstance(function, functools.partial) else function
    named = named if hasattr(named, "__qualname__") else type(named)
    label = f"{named.__module__}:{named.__qualname__}"
    try:
        pickled, imports = pickle_with_imports(function)
    except (TypeError, pickle.PicklingError) as error:
        raise ConfigError(
            f"the transform {label} cannot be sent to a worker ({error}); open files, connections and models "
            "inside it, or name it as FILE.py:NAME"
        ) from None
    return _Packed(function, pickled, label, user_modules.add_with_imports(modules, imports, []))


def as_flag(given: str | Function) -> str | None:
    """What --transform takes for it from any working directory. None if only the program has it."""
    if isinstance(given, str):
        where, _, name = given.rpartition(":")
        return f"{Path(where).expanduser().absolute()}:{name}" if where.endswith(".py") else given
    module, name = getattr(given, "__module__", "__main__"), getattr(given, "__qualname__", "<")
    is_importable = module != "__main__" and name.isidentifier()
    return f"{module}:{name}" if is_importable else None
