"""Which Python files a user's function or source consists of, and a fingerprint of them.

Data files, the environment and the network are not seen. So an equal fingerprint does not mean equal results,
and `BuildContext.has_single_use_tokens` limits what is concluded from it.
"""

import contextlib
import importlib.util
import inspect
import io
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import cloudpickle

from shardmill.pipelines.runtime.user_modules import Modules, imports_of, is_ours_or_pythons
from shardmill.schemas.files import Checksum
from shardmill.schemas.hashing import fingerprint_of


def pickle_with_imports(value: object) -> tuple[bytes, set[str]]:
    """`value` as cloudpickle gives it, and the names of the modules that it needs."""
    data = io.BytesIO()
    pickler = _ImportRecorder(data)
    pickler.dump(value)
    return data.getvalue(), pickler.imports


class _ImportRecorder(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.imports: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            self.imports.add(value.__name__)
        elif callable(value) and isinstance(home := getattr(value, "__module__", None), str):
            self.imports.add(home)
            if home == "__main__" and isinstance(value, types.FunctionType):
                self._add_imports_inside(value)
        return super().reducer_override(value)

    def _add_imports_inside(self, function: types.FunctionType) -> None:
        """A script's function travels in the pickle, without the rest of its file."""
        with contextlib.suppress(OSError):  # It was given to `exec`.
            source = inspect.getsource(function)
            block = f"if True:\n{source}" if source[:1].isspace() else source
            self.imports.update(imports_of(block.encode(), ""))


def fingerprint_of_files(modules: Modules, imports: Iterable[str]) -> str:
    """Of the user's `modules`, and of the installed packages among `imports`."""
    packages = {name.partition(".")[0] for name in imports} - modules.keys() - {"__main__"}
    installed = {name: _checksum_of_package(name) for name in packages if not is_ours_or_pythons(name)}
    return fingerprint_of([fingerprint_of_modules(modules), sorted(installed.items())])


def fingerprint_of_modules(modules: Modules) -> str:
    """It covers no path, so it is the same on any machine."""
    return fingerprint_of({name: str(Checksum(module.source)) for name, module in modules.items()})


def _checksum_of_package(name: str) -> str:
    """Of its Python files, since a package need not tell its version, or raise it."""
    checksum = Checksum()
    with contextlib.suppress(ValueError, ImportError):  # Then it has no files.
        if spec := importlib.util.find_spec(name):
            folders = spec.submodule_search_locations or ()
            paths = [path for folder in folders for path in sorted(Path(folder).rglob("*.py"))]
            for path in filter(Path.is_file, paths or [Path(spec.origin or "")]):
                checksum.update(path.read_bytes())
    return str(checksum)
