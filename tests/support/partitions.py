"""A labelled corpus, and a reader of partitions that follows docs/format.md and needs no shardmill."""

import collections
import random

import pyarrow as pa

from cleaning import prose, write_records
from corpora import read_manifest

TEMPLATE = '{{ _corpus }}/{{ topic | default("all") }}/{{ "high" if score | default(0) >= 4 else "low" }}'
OPTIONS = {"partition_by": TEMPLATE, "text_column": ["text", "content"]}


def write_labelled(folder, seed=0, count=120, words=12, earlier=()):
    """`web/` has topics and scores, and `code/` another text column. A fifth of the texts are copies.

    Gives the two folders, and each record's partition and text.
    """
    rng, texts, expected, files = random.Random(seed), list(earlier), [], collections.defaultdict(list)
    for number in range(count):
        texts.append(
            rng.choice(texts) if texts and rng.random() < 0.2 else prose(rng, rng.randint(1, 2 * words))
        )
        if number < count * 3 // 4:
            topic, score = "rare" if number == 0 else rng.choice(["art"] + ["news"] * 5), rng.randint(1, 5)
            files[f"web/{number * 4 // count}.jsonl"].append(
                {"text": texts[-1], "topic": topic, "score": score}
            )
            expected.append((f"web/{topic}/{'high' if score >= 4 else 'low'}", texts[-1]))
        else:
            files["code/all.jsonl"].append({"content": texts[-1]})
            expected.append(("code/all/low", texts[-1]))
    for path, records in files.items():
        write_records(folder / path, records)
    return [folder / "web", folder / "code"], expected


def read_partitions(dataset):
    """By partition and split, each document's ids by its id, in the stored order."""
    found = {}
    for name, partition in read_manifest(dataset)["partitions"].items():
        for split, layout in partition["splits"].items():
            segments = collections.defaultdict(list)
            for file in layout["files"]:
                table = pa.ipc.open_stream((dataset / file["path"]).read_bytes()).read_all()
                assert table.schema.metadata[b"fingerprint"].decode() == partition["fingerprint"]
                for row in table.to_pylist():
                    ids = iter(row["input_ids"])
                    for length, doc_id, offset in zip(
                        row["doc_lengths"], row["doc_ids"], row["doc_offsets"], strict=True
                    ):
                        segments[doc_id].append((offset, [next(ids) for _ in range(length)]))
            found[name, split] = {
                doc_id: [id_ for _, ids in sorted(own) for id_ in ids] for doc_id, own in segments.items()
            }
    return found


def partitions_of(dataset):
    """By a document's id, its partition."""
    return {doc_id: name for (name, _), documents in read_partitions(dataset).items() for doc_id in documents}
