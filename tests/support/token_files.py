"""Made-up documents of token ids, and a reader of built ones that follows docs/format.md."""

import collections
import random

from corpora import EOS, read_manifest, read_rows


def make_documents(count, seed=0, longest=150):
    """Distinct ones for the built-in tokenizer, each ending in EOS."""
    rng = random.Random(seed)
    lengths = (rng.choice([1, 5, 30, 61, 125, longest]) for _ in range(count))
    return [[*divmod(at, 256), *rng.choices(range(1, 256), k=size), EOS] for at, size in enumerate(lengths)]


def with_prompt(ids, length):
    return {"input_ids": ids, "labels": [-100] * length + ids[length:]}


def read_labelled(dataset, split="train"):
    """Each document's ids and labels, in the corpus's order."""
    segments = collections.defaultdict(list)
    for row in read_rows(dataset, split) if split in read_manifest(dataset)["splits"] else ():
        tokens = zip(row["input_ids"], row.get("loss_mask") or [True] * len(row["input_ids"]), strict=True)
        for length, doc_id, offset in zip(
            row["doc_lengths"], row["doc_ids"], row["doc_offsets"], strict=True
        ):
            segments[doc_id].append((offset, [next(tokens) for _ in range(length)]))
    documents = (
        [token for _, own in sorted(segments[doc_id]) for token in own] for doc_id in sorted(segments)
    )
    return [
        {
            "input_ids": [id_ for id_, _ in each],
            "labels": [id_ if is_trained else -100 for id_, is_trained in each],
        }
        for each in documents
    ]


def read_ids(dataset, split="train"):
    return [each["input_ids"] for each in read_labelled(dataset, split)]


def in_any_order(records):
    return sorted((each["input_ids"], each["labels"]) for each in records)
