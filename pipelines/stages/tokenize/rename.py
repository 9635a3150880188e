"""Reuse the cached tokens of files that are now named otherwise.

Adding `crawl/a.jsonl` to a corpus renames `a.jsonl` to `web/a.jsonl`. A record's key, which places it in the
shuffle, depends on that name, and its tokens do not. So the part is sorted anew, and nothing is tokenized.
"""

from collections.abc import Sequence

import numpy as np

from shardmill.pipelines.parts.cache import PartMeta, TokenCache
from shardmill.pipelines.parts.part_file import Part, lay_out_part, read_entries, read_tokens
from shardmill.pipelines.sources.base import ReadTask
from shardmill.pipelines.stages.tokenize.reading import salt_of
from shardmill.pipelines.storage.checked import read_checked
from shardmill.schemas.files import Checksum
from shardmill.schemas.hashing import mix, unmix

Names = list[tuple[str, str]]


def names_of(task: ReadTask) -> Names:
    return [(piece.name, piece.shuffle_name) for piece in task]


def renamed(
    cache: TokenCache, key: str, meta: PartMeta, names: Names, sidecars: Sequence[str], dtype: np.dtype
) -> PartMeta:
    """Stores the part that these `names` give, beside that of `meta`."""
    location = cache.part_location(key, meta)
    new_names, salt_changes = {}, {}
    for (old, old_in_shuffle), (new, new_in_shuffle) in zip(meta.names, names, strict=True):
        new_names[old], salt_changes[old] = new, salt_of(old_in_shuffle) ^ salt_of(new_in_shuffle)
    records, chunks = meta.stats.records, []
    if meta.records:
        documents = read_entries([Part(location, meta.records, meta.tokens)])
        tokens, entries = read_tokens(documents, dtype), documents.entries
        changes = np.repeat(np.array([salt_changes[old] for old in records], np.uint64), [*records.values()])
        entries["key"] = mix(unmix(entries["key"]) ^ changes[entries["doc_id"]])
        chunks = lay_out_part(entries, tokens, dtype)
    meta.stats.records = {new_names[old]: count for old, count in records.items()}
    meta.names, meta.checksum = names, str(Checksum(*chunks))
    cache.store(key, meta, chunks, {suffix: read_checked(location + suffix) or b"" for suffix in sidecars})
    return meta
