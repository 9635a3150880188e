"""The user's own modules, as source code that travels to workers which do not have the files."""

import ast
import contextlib
import importlib
import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from shardmill.pipelines.runtime.user_code import is_in_library, is_ours_or_pythons
from shardmill.schemas.errors import ConfigError


class Module(NamedTuple):
    path: str | None
    """None for a folder without `__init__.py`."""
    source: bytes
    folders: list[str] | None
    """Set for a package."""


Modules = dict[str, Module]
"""By name."""


def add_with_imports(modules: Modules, names: Iterable[str], folders: Sequence[str]) -> None:
    """Add those of `names` that are the user's, and all that they import. `folders` are searched first."""
    importlib.invalidate_caches()
    pending, seen = list(names), set[str]()
    while pending:
        name = pending.pop()
        parent = name.rpartition(".")[0]
        if parent and parent not in seen:
            pending += [name, parent]
        elif name not in seen:
            seen.add(name)
            if module := _find(name, modules, folders):
                if modules.setdefault(name, module).source != module.source:
                    raise ConfigError(
                        f"the transforms import two modules named {name}, {modules[name].path} and "
                        f"{module.path}; rename one"
                    )
                pending += imports_of(module, name if module.folders else parent)


def _find(name: str, modules: Modules, folders: Sequence[str]) -> Module | None:
    if parent := name.rpartition(".")[0]:
        inside = modules[parent].folders if parent in modules else None
        # By its last name alone, or a folder without `__init__.py` would look for its imported parent.
        spec = PathFinder.find_spec(name.rpartition(".")[2], inside) if inside else None
    elif is_ours_or_pythons(name) or name == "__main__":
        return None
    elif not (spec := PathFinder.find_spec(name, [*folders, *sys.path])):
        with contextlib.suppress(ValueError, ImportError):
            spec = importlib.util.find_spec(name)  # An editable install has a finder of its own.
    if not spec:
        return None
    inner = None if spec.submodule_search_locations is None else [*spec.submodule_search_locations]
    if any(map(is_in_library, filter(None, [spec.origin, *(inner or ())]))):
        return None
    if not spec.origin:
        return Module(None, b"", inner)
    is_source = spec.origin.endswith(".py") and os.path.isfile(spec.origin)
    return Module(spec.origin, Path(spec.origin).read_bytes(), inner) if is_source else None


def imports_of(module: Module, package: str) -> Iterator[str]:
    """Also those inside functions, and names that may turn out to be no modules."""
    with contextlib.suppress(SyntaxError, ValueError):  # Importing it reports that.
        for node in ast.walk(ast.parse(module.source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                with contextlib.suppress(ImportError):
                    base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{base}.{alias.name}" for alias in node.names)


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """It compiles the source itself: Python's cached bytecode misses an edit within the same second."""

    def __init__(self, modules: Modules) -> None:
        self._modules = modules

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not (module := self._modules.get(name)):
            return None
        spec = ModuleSpec(name, self, origin=module.path)
        spec.submodule_search_locations, spec.has_location = module.folders, bool(module.path)
        return spec

    def exec_module(self, made: ModuleType) -> None:
        module = self._modules[made.__name__]
        exec(compile(module.source, module.path or made.__name__, "exec", dont_inherit=True), vars(made))


def install(modules: Modules) -> None:
    """From now on this process imports these, whatever an earlier build has left in it."""
    sys.meta_path[:] = [_Importer(modules), *(each for each in sys.meta_path if type(each) is not _Importer)]
    for name in modules:
        sys.modules.pop(name, None)


@contextlib.contextmanager
def installed(modules: Modules, folders: Sequence[str]) -> Iterator[None]:
    """For the launcher, whose own copies of these modules are put back afterwards."""
    own = {name: sys.modules[name] for name in modules if name in sys.modules}
    finders, path = list(sys.meta_path), list(sys.path)
    install(modules)
    sys.path += folders  # For a module that is imported by a name that the code computes.
    try:
        yield
    finally:
        added = [each for each in sys.meta_path if each not in finders and type(each) is not _Importer]
        sys.meta_path[:], sys.path[:] = [*finders, *added], [*path, *sys.path[len(path) + len(folders) :]]
        sys.modules.update(own)
