"""--partition-by, with limits so small that a hundred documents need many parts, buckets and rounds."""

import collections
import random

import pytest
import xxhash

from chats import assistant, user
from cleaning import prose, write_records
from corpora import EOS, jsonl, make_texts, read_manifest, snapshot, write
from partitions import OPTIONS, partitions_of, read_partitions, write_labelled
from shardmill.pipelines.curation import partition_names
from shardmill.pipelines.parts import part_file
from shardmill.pipelines.stages import merge
from shardmill.schemas import BuildError, ConfigError, SourceError
from stages import force_merging, shrink


def model(records, dedup="none", val_size=0, val_fraction=0, max_samples=None, **_):
    """By partition and split, the ids of the documents."""
    firsts, by_name = {}, collections.defaultdict(list)
    for doc_id, (name, text) in enumerate(records[:max_samples]):
        if firsts.setdefault(text, doc_id) == doc_id or dedup == "none":
            by_name[name].append(doc_id)
    hashes = [xxhash.xxh3_64_intdigest(text.encode()) for _, text in records]
    held_out = {doc_id for ids in by_name.values() for doc_id in ids if hashes[doc_id] < val_fraction * 2**64}
    for ids in by_name.values():
        distinct = sorted({hashes[doc_id]: doc_id for doc_id in reversed(ids)}.items())
        held_out |= {doc_id for _, doc_id in distinct[: min(val_size, len(ids) // 10)]}
    expected, held_texts = collections.defaultdict(list), {records[doc_id][1] for doc_id in held_out}
    for name, ids in by_name.items():
        for doc_id in ids:
            if doc_id in held_out or records[doc_id][1] not in held_texts:
                expected[name, "validation" if doc_id in held_out else "train"].append(doc_id)
    return expected


@pytest.mark.parametrize("seed", range(12))
def test_each_document_is_in_its_own_partition_once_however_the_work_is_cut(
    stages, tmp_path, out, monkeypatch, seed
):
    sources, records = write_labelled(tmp_path, seed)
    options = OPTIONS | {
        "packing": ["concat", "best-fit", "pad"][seed % 3],
        "shuffle": seed % 4 != 1,
        "dedup": ["none", "exact"][seed // 2 % 2],
        "max_samples": 100 if seed % 5 == 4 else None,
        **[{"val_size": 3}, {"val_fraction": 0.2}, {"val_size": 100}, {}][seed // 3],
    }
    shrink(monkeypatch, task_bytes=3000, part_bytes=10**6, writer_tokens=10**6)
    manifest = stages.run(sources, out, **options).manifest
    found, most = read_partitions(out), 64 if options["packing"] == "pad" else None
    assert {key: sorted(documents) for key, documents in found.items()} == model(records, **options)
    for documents in found.values():
        assert documents == {doc_id: [*records[doc_id][1].encode(), EOS][:most] for doc_id in documents}
        if options["packing"] == "concat" and len(documents) > 10:
            assert (list(documents) == sorted(documents)) == (not options["shuffle"])
    counts = manifest.counts
    assert counts.documents == sum(map(len, found.values()))
    assert counts.documents + sum(counts.skipped.values()) == len(records[: options["max_samples"]])

    shrink(monkeypatch, task_bytes=700)
    force_merging(monkeypatch, 4)
    assert stages.run(sources, tmp_path / "cut", **options).merge_rounds
    assert snapshot(tmp_path / "cut") == snapshot(out)


def test_conversations_are_partitioned_and_a_held_out_question_is_trained_on_nowhere(
    chat_stages, tmp_path, out
):
    records = [
        {"messages": [user(f"q{number % 50}"), assistant(f"a{number}")], "source": f"s{number % 3}"}
        for number in range(150)
    ]
    source = write_records(tmp_path / "a.jsonl", records)
    built = chat_stages.run(source, out, partition_by="{{ source }}", val_size=2)
    found, questions = read_partitions(out), {"train": set(), "validation": set()}
    assert [len(found[f"s{number}", "validation"]) for number in range(3)] == [2, 2, 2]
    for (name, split), documents in found.items():
        assert {records[doc_id]["source"] for doc_id in documents} == {name}
        questions[split] |= {doc_id % 50 for doc_id in documents}
    assert len(questions["train"]) + len(questions["validation"]) == 50
    assert not built.remarks


@pytest.mark.parametrize("bos", [False, True])
def test_tokens_is_the_stored_length_also_when_the_cache_has_another(stages, tmp_path, bos):
    source = write(tmp_path / "a.jsonl", jsonl(["a", "bc", "def"]))
    for with_bos in (not bos, bos):
        out = tmp_path / str(with_bos)
        stages.run(source, out, partition_by="{{ _tokens }}", bos=with_bos, cache_dir=tmp_path / "cache")
        found = read_partitions(out)
        assert [str(len(ids)) for documents in found.values() for ids in documents.values()] == [
            name for name, _ in found
        ]


BAD_NAMES = [
    *(
        "../up",
        "/root",
        "a/../../b",
        "a//b",
        "",
        "a/",
        ".hidden",
        "a /b",
        "a\\b",
        "a\nb",
        "a\0b",
        "\ud800",
        "C#",
    ),
    *(
        "a*",
        "x" * 300,
        "tokenizer",
        "Dropped/a",
        "dedup",
        "build.json",
        "a/manifest.json",
        "a/readme.md",
        None,
        ["a"],
    ),
]


@pytest.mark.parametrize("name", BAD_NAMES, ids=lambda name: ascii(name)[:20])
def test_a_name_that_cannot_be_a_folder_makes_a_bad_record(stages, tmp_path, out, name):
    source = write_records(
        tmp_path / "a.jsonl", [{"text": "one", "topic": "ok"}, {"text": "two", "topic": name}]
    )
    with pytest.raises(SourceError, match=r"(?s)a.jsonl, line 2: --partition-by: .*--on-error skip"):
        stages.run(source, out, partition_by="{{ topic }}")
    manifest = stages.run(source, out, partition_by="{{ topic }}", on_error="skip").manifest
    assert (partitions_of(out), manifest.counts.skipped) == ({0: "ok"}, {"bad_partition": 1})
    assert [bad.record for bad in manifest.bad_records] == [2]


def test_a_record_without_the_column_is_told_of_default_unless_it_is_past_the_limit(stages, tmp_path, out):
    source = write_records(tmp_path / "a.jsonl", [{"text": "one", "topic": "ok"}, {"text": "two"}])
    with pytest.raises(SourceError, match=r"(?s)line 2: .*no column 'topic'.*default"):
        stages.run(source, out, partition_by="{{ topic }}")
    with pytest.raises(SourceError, match="no record has: there is no column 'topik'"):
        stages.run(source, out, partition_by="{{ topik | default('all') }}")
    assert list(stages.run(source, out, partition_by="{{ topic }}", max_samples=1).manifest.partitions) == [
        "ok"
    ]


def test_a_null_takes_no_branch_without_a_default(stages, tmp_path, out):
    source = write_records(
        tmp_path / "a.jsonl", [{"text": "one", "score": 1}, {"text": "two", "score": None}]
    )
    with pytest.raises(SourceError, match=r"(?s)line 2: .*'score' is null.*default"):
        stages.run(source, out, partition_by="{{ 'low' if score < 4 else 'high' }}")
    stages.run(source, out, partition_by="{{ 'low' if score | default(0) < 4 else 'high' }}")
    assert partitions_of(out) == {0: "low", 1: "low"}


@pytest.mark.parametrize("limit", [None, 2])
@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a", "a/b"], "cannot lie in another"),
        (["a/train", "a"], "cannot lie in another"),
        (["tier-1", "tier-1.0"], "differ only in spelling"),
        (["News/a", "news/b"], "differ only in spelling"),
        (["\u00e9", "e\u0301"], "differ only in spelling"),
    ],
)
def test_names_that_collide_stop_the_build(stages, tmp_path, out, names, cause, limit):
    source = write_records(tmp_path / "a.jsonl", [{"text": name, "topic": name} for name in names])
    with pytest.raises(ConfigError, match=cause):
        stages.run(source, out, partition_by="{{ topic }}", max_samples=limit, on_error="skip")


def test_the_names_of_splits_and_of_any_script_are_ordinary(stages, tmp_path, out):
    names = ["train", "validation", "merged", "中文/C++", "a b/v1.0", "x/tokenizer"]
    source = write_records(tmp_path / "a.jsonl", [{"text": name, "topic": f" {name}\n"} for name in names])
    stages.run(source, out, partition_by="{{ topic }}", num_shards=8)
    assert partitions_of(out) == dict(enumerate(names))


@pytest.mark.parametrize("template", ["{{ number }}", "https://host/{{ number }}"])
def test_too_many_names_stop_the_first_task_that_meets_them(stages, tmp_path, out, template):
    for file in range(3):
        write_records(
            tmp_path / f"in/{file}.jsonl", [{"text": "a", "number": number} for number in range(4097)]
        )
    with pytest.raises(ConfigError, match="over 4,096 names"):
        stages.run(tmp_path / "in", out, partition_by=template, on_error="skip")
    assert not list(tmp_path.glob("out.cache/parts/*"))


def test_too_many_paths_are_refused_before_the_job_and_a_limit_counts_only_its_own(
    stages, tmp_path, out, monkeypatch
):
    monkeypatch.setattr(partition_names, "MAX_PARTITIONS", 3)
    for file in range(4):
        write(tmp_path / f"in/{file}.jsonl", jsonl(["a"]))
    with pytest.raises(ConfigError, match="over 3 names"):
        stages.prepare(tmp_path / "in", out, partition_by="{{ _file }}")
    with pytest.raises(ConfigError, match="over 3 names"):
        stages.run(tmp_path / "in", out, partition_by="{{ _file }}", max_samples=4)
    assert (
        len(stages.run(tmp_path / "in", out, partition_by="{{ _file }}", max_samples=3).manifest.partitions)
        == 3
    )


def test_val_size_stops_if_every_partition_is_too_small_for_it(stages, tmp_path, out):
    source = write(tmp_path / "a.jsonl", jsonl(make_texts(9)))
    with pytest.raises(ConfigError, match="would hold out none"):
        stages.run(source, out, partition_by="{{ _corpus }}", val_size=1)


@pytest.mark.integration
def test_a_corpus_in_the_order_of_its_partitions_is_merged_in_small_pieces(
    stages, tmp_path, out, monkeypatch
):
    rng, sizes, lay_out_copy = random.Random(0), [], merge.lay_out_copy
    for name in "abcdefgh":
        write(tmp_path / f"in/{name}.jsonl", jsonl(prose(rng, 4) for _ in range(1000)))
    shrink(monkeypatch, task_bytes=4000, part_bytes=10_000, writer_tokens=10**5)
    monkeypatch.setattr("shardmill.pipelines.parts.corpus.BUCKET_TOKENS", 30_000)
    force_merging(monkeypatch, 30)

    def measure(*arguments):
        part, chunks = lay_out_copy(*arguments)
        sizes.append(part.size(2))
        return part, chunks

    monkeypatch.setattr(merge, "lay_out_copy", measure)
    stages.run(tmp_path / "in", out, partition_by="{{ _file }}", max_seq_len=1024)
    assert max(sizes) < 3 * part_file.PART_BYTES
    assert collections.Counter(partitions_of(out).values()) == {f"{name}.jsonl": 1000 for name in "abcdefgh"}


def test_overwriting_leaves_nothing_of_other_partitions(stages, tmp_path, out):
    sources, _ = write_labelled(tmp_path)
    for number, template in enumerate(
        [OPTIONS["partition_by"], "{{ _corpus }}", None, "train/{{ _corpus }}", None]
    ):
        options = OPTIONS | {"partition_by": template, "packing": ["pad", "concat"][number % 2]}
        stages.run(sources, out, overwrite=True, **options)
        stages.run(sources, tmp_path / f"clean-{number}", **options)
        assert snapshot(out) == snapshot(tmp_path / f"clean-{number}")
        assert all(any(path.iterdir()) for path in out.rglob("*") if path.is_dir())


def test_a_partition_takes_no_folder_that_has_other_files_and_is_no_place_for_a_build(stages, tmp_path, out):
    sources, _ = write_labelled(tmp_path / "data")
    before = snapshot(tmp_path / "data")
    with pytest.raises(BuildError, match=r"data/code/all.jsonl is in the way"):
        stages.run(sources, tmp_path / "data", **OPTIONS)
    assert before.items() <= snapshot(tmp_path / "data").items()
    assert not (tmp_path / "data/manifest.json").exists()

    stages.run(sources, out, **OPTIONS)
    with pytest.raises(BuildError, match=r"(?s)partition web of a larger dataset.*not be replaced"):
        stages.run(sources, out / "web", overwrite=True, text_column=OPTIONS["text_column"])
    assert read_manifest(out / "web") == {"format_version": 3, "partition": "web"}
