"""The token cache: parts that outlive a build, so that a restart or another build tokenizes nothing twice.

A task's parts are found by its *key*, which stands for its input and the tokenizer, and by their first
record. Each has a `PartMeta`, written after it, with its checksum and all that the job needs to know of it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from pydantic import BaseModel, Field

from shardmill.pipelines.curation.steps import StepStats
from shardmill.pipelines.output.workspace import Workspace
from shardmill.pipelines.sources.left_out import LeftOut
from shardmill.pipelines.sources.lost_records import LostRecords
from shardmill.pipelines.storage.base import Chunk, Storage, storage_for
from shardmill.pipelines.storage.checked import has_checksum, read_checked, write_checked
from shardmill.pipelines.tokenizer import SpecialTokenSample
from shardmill.schemas.hashing import fingerprint_of

CACHE_NAME = ".shardmill-cache"
CACHE_VERSION = 12
"""Raise it with any change to a part's layout, or to the records, ids or rows that a command gives.

Earlier tokens are then not reused, and an earlier dataset is compared before it counts as already built.
"""


class ReadStats(BaseModel):
    """What reading some records showed, besides their tokens."""

    records: dict[str, int] = {}
    """By file, in order."""
    lost: LostRecords = Field(default_factory=LostRecords)
    left_out: LeftOut = Field(default_factory=LeftOut)
    """Of the members of archives."""
    errors: int = 0
    special_tokens: SpecialTokenSample = Field(default_factory=SpecialTokenSample)
    remarks: set[str] = set()
    steps: StepStats = Field(default_factory=StepStats)

    def add(self, later: "ReadStats") -> None:
        for name, count in later.records.items():
            self.records[name] = self.records.get(name, 0) + count
        self.lost.add(later.lost)
        self.left_out.add(later.left_out)
        self.remarks |= later.remarks
        self.steps.add(later.steps)
        self.errors += later.errors
        self.special_tokens.add(later.special_tokens)


class PartMeta(BaseModel):
    first: int
    """The number of the part's first record in its task."""
    records: int
    tokens: int
    documents: int
    tokenless: int
    """Documents whose text gave no token."""
    is_last: bool
    source_bytes: int
    text_digest: int
    """Of the records as they were read."""
    names: list[tuple[str, str]]
    """Of the task's pieces, in the dataset and in its shuffle."""
    stats: ReadStats
    engine: str
    checksum: str


@dataclass(frozen=True)
class TokenCache:
    location: str
    output: str
    """Of the build that uses it. Builds into other folders may share the cache."""

    @classmethod
    def single_use(cls, workspace: Workspace) -> "TokenCache":
        """For the tokens that no later build may take."""
        return cls(workspace.single_use_tokens, workspace.output)

    @property
    def _storage(self) -> Storage:
        return storage_for(self.location)

    @property
    def _staging(self) -> str:
        return f"{self.location}/unfinished-{fingerprint_of(self.output)}"

    def part_location(self, key: str, meta: PartMeta) -> str:
        # By content, so that two builds that end a part at different records never write one name.
        return f"{self.location}/parts/{key}-{meta.first}-{meta.checksum[-16:]}.part"

    def _meta_location(self, key: str, first: int) -> str:
        return f"{self.location}/parts/{key}-{first}.meta"

    def find(self, key: str, first: int, sidecars: Sequence[str] = ()) -> PartMeta | None:
        """The part that starts at this record, unless it or one of these sidecars is absent or damaged."""
        if not (data := read_checked(self._meta_location(key, first))):
            return None
        meta = PartMeta.model_validate_json(data)
        location = self.part_location(key, meta)
        has_sidecars = all(read_checked(location + suffix) is not None for suffix in sidecars)
        return meta if has_sidecars and has_checksum(location, meta.checksum) else None

    def store(self, key: str, meta: PartMeta, part: Sequence[Chunk], sidecars: Mapping[str, Chunk]) -> None:
        # What a power cut tears fails its checksum, so nothing needs to wait for the disk.
        self._storage.write(self.part_location(key, meta), part, staging=self._staging)
        for suffix, data in sidecars.items():
            write_checked(self.part_location(key, meta) + suffix, data, self._staging)
        write_checked(self._meta_location(key, meta.first), meta.model_dump_json().encode(), self._staging)

    def remove(self, keys: Iterable[str]) -> None:
        folder = f"{self.location}/parts"
        if wanted := set(keys):
            names = [name for name in self._storage.sizes(folder) if name.partition("-")[0] in wanted]
            self._storage.delete([f"{folder}/{name}" for name in names])

    def tidy(self) -> None:
        """Remove the unfinished files of builds into this output folder, and the cache if it is empty."""
        self._storage.delete_folder(self._staging)
        self._storage.prune([f"{self.location}/parts"])
        if self.location.endswith(f"/{CACHE_NAME}"):
            self._storage.prune([self.location])

    def size(self) -> int:
        return sum(self._storage.sizes(f"{self.location}/parts").values())
