"""Read any `TextSource`: in parallel if it can split itself, else as one task."""

import functools
import itertools
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle

from shardmill.pipelines.runtime.user_code import fingerprint_of_files, pickle_with_imports
from shardmill.pipelines.runtime.user_modules import Modules, add_with_imports
from shardmill.pipelines.sources.base import Advance, Listing, ReadTask, TextSource
from shardmill.pipelines.sources.formats.path_columns import Argument
from shardmill.schemas.errors import SourceError
from shardmill.schemas.fields import only_text
from shardmill.schemas.files import Checksum
from shardmill.schemas.records import Fields, Record, numbered, text_of

_METHOD = "iter_texts()"


@dataclass(frozen=True)
class _Stretch:
    name: str
    pickled: bytes
    """By cloudpickle, which unlike Beam's coder takes a class from a script or a notebook."""
    identity: str | None
    source_kind: str

    size = 0

    @property
    def shuffle_name(self) -> str:
        return self.name

    def records(self, advance: Advance, columns: Sequence[str] = ()) -> Iterator[Record]:
        texts = (text_of({_METHOD: text}, _METHOD) for text in cloudpickle.loads(self.pickled).iter_texts())
        return numbered(only_text(text, "text", columns or ["text"]) for text in texts)

    def path_columns(self, member: str | None = None) -> Fields:
        return Argument(self.source_kind).columns(self.name, member)

    def place(self, index: int, position: int) -> str:
        return f"{self.name}, record {index + 1}"


def plugin_listing(source: TextSource, kind: str, files: Listing | None = None) -> Listing:
    """`files` lists what a subclass of a built-in source reads."""
    files = files or Listing(iter(()), None, stamp="", notes=[])
    return Listing(
        _PluginTasks(source, kind, None if files.unstamped else files.stamp),
        size=None,
        stamp=files.stamp,
        notes=[f"Reading from the source {kind}", *files.notes],
        unstamped=files.unstamped or f"the source {kind}",
        runs_users_code=True,
    )


class _PluginTasks(Iterator[ReadTask]):
    """Without a `stamp`, nothing is cached. `taken` names the stretches that an earlier copy has given."""

    def __init__(self, source: TextSource, kind: str, stamp: str | None, taken: Sequence[str] = ()) -> None:
        self._source, self._kind, self._stamp, self._taken = source, kind, stamp, dict.fromkeys(taken)
        self._code_of = functools.cache(_fingerprint_of_code)
        self._stretches: Iterator[Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            source = cloudpickle.dumps(self._source)
        except (TypeError, pickle.PicklingError):  # Only its stretches have to travel.
            return iter, (list(self),)
        return _restored, (source, self._kind, self._stamp, list(self._taken))

    def __next__(self) -> ReadTask:
        source, kind = self._source, self._kind
        if self._stretches is None:
            stretches = source.split() if hasattr(source, "split") else [source]
            self._stretches = itertools.islice(stretches, len(self._taken), None)
            self._fingerprint = source.source_fingerprint()
        stretch = next(self._stretches)
        name = str(getattr(stretch, "name", f"{kind}-{len(self._taken):05d}"))
        if name in self._taken:
            raise SourceError(
                f"the source {kind} gave two of its stretches the name {name!r}; each needs its own"
            )
        self._taken[name] = None
        try:
            pickled, imports = pickle_with_imports(stretch)
        except (TypeError, pickle.PicklingError) as error:
            raise SourceError(
                f"the source {kind} cannot be sent to a worker ({error}); "
                "open files and connections inside its iter_texts()"
            ) from None
        code = self._code_of(frozenset([*imports, type(source).__module__]))
        identity = f"{kind} {self._fingerprint} {self._stamp} {name} {code} {Checksum(pickled)}"
        return (_Stretch(name, pickled, None if self._stamp is None else identity, kind),)


def _fingerprint_of_code(imports: frozenset[str]) -> str:
    modules: Modules = {}
    return fingerprint_of_files(modules, add_with_imports(modules, imports, []))


def _restored(source: bytes, kind: str, stamp: str | None, taken: list[str]) -> _PluginTasks:
    return _PluginTasks(cloudpickle.loads(source), kind, stamp, taken)
