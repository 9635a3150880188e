"""Merged parts and shards outlive a build that fails."""

import collections

import pytest

from corpora import jsonl, make_texts, snapshot, write
from shardmill.pipelines.parts import corpus
from shardmill.pipelines.stages import merge
from shardmill.pipelines.stages.pack import rows
from shardmill.pipelines.stages.write import shards as writing
from shardmill.schemas import BuildError
from stages import force_merging, shrink

SETTINGS = {"num_shards": 40, "val_size": 5}


class Killed(BaseException):
    pass


@pytest.fixture
def made(monkeypatch):
    """How many shards and merged parts were stored. Set `made.most[kind]` to be killed at the next."""
    made = collections.Counter()
    made.most = {}

    def counting(kind, original):
        def store(*args):
            if made[kind] == made.most.get(kind):
                raise Killed
            made[kind] += 1
            return original(*args)

        return store

    shrink(monkeypatch, 2000, 10**4, 10**4)
    monkeypatch.setattr(corpus, "BUCKET_TOKENS", 4000)
    force_merging(monkeypatch, 4)
    monkeypatch.setattr(writing, "store_batch", counting("shards", writing.store_batch))
    monkeypatch.setattr(merge, "store_file", counting("merges", merge.store_file))
    return made


@pytest.fixture
def restart(stages, source, tmp_path, out, made):
    """Kill a build once so much is done, call `meanwhile`, and build again. Gives what each build made."""

    def run(kind, share, meanwhile=lambda: None, **settings):
        assert stages.run(source, tmp_path / "clean", **SETTINGS | settings).merge_rounds == 2
        whole = dict(made)
        made.clear()
        made.most[kind] = int(share * whole[kind])
        with pytest.raises(Killed):
            stages.run(source, out, **SETTINGS | settings)
        first = collections.Counter(dict(made))
        made.clear()
        made.most.clear()
        meanwhile()
        stages.run(source, out, **SETTINGS | settings)
        assert snapshot(out) == snapshot(tmp_path / "clean")
        assert not (out / ".shardmill-building").exists()
        return whole, first, made

    return run


def finished(out, pattern):
    return sorted(out.glob(f".shardmill-building/finished/*/{pattern}"))


def flip_a_bit(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("packing", ["concat", "best-fit"])
@pytest.mark.parametrize(("kind", "share"), [("merges", 0.3), ("merges", 0.9), ("shards", 0.9)])
def test_a_restart_makes_only_what_is_missing(restart, kind, share, packing):
    whole, first, second = restart(kind, share, packing=packing)
    assert first + second == whole


def test_a_damaged_or_missing_shard_alone_is_made_again(restart, out):
    def harm():
        shards = finished(out, "train/*.arrow")
        flip_a_bit(shards[2], -100)
        shards[3].unlink()
        flip_a_bit(finished(out, "train/*.meta")[20], -3)

    whole, first, second = restart("shards", 0.9, harm)
    assert first["shards"] + second["shards"] == whole["shards"] + 3


@pytest.mark.parametrize("at", [-1, 24], ids=["a token", "a document's id"])
def test_a_damaged_merged_part_stops_one_build_and_the_next_mends_it(restart, stages, source, out, at):
    def harm():
        flip_a_bit(finished(out, "merged/*-train-2-*.part")[0], at)
        with pytest.raises(BuildError, match="the same command will make it again"):
            stages.run(source, out, **SETTINGS)

    restart("shards", 0, harm)


@pytest.mark.parametrize("change", ["seed", "text"])
def test_the_shards_of_another_plan_are_not_taken(stages, source, tmp_path, out, made, change):
    made.most["shards"] = 30
    with pytest.raises(Killed):
        stages.run(source, out, **SETTINGS)
    made.most.clear()
    if change == "text":
        write(source, source.read_bytes().replace(b"mill", b"MILL", 1))
    settings = SETTINGS | {"seed": int(change == "seed")}
    assert stages.run(source, out, **settings).reused_shards == 0
    stages.run(source, tmp_path / "clean", **settings)
    assert snapshot(out) == snapshot(tmp_path / "clean")


def test_each_bucket_is_packed_once_however_many_writers_share_it(stages, tmp_path, out, monkeypatch):
    calls, original = [], rows.pack_best_fit
    monkeypatch.setattr(rows, "pack_best_fit", lambda *args: calls.append(1) or original(*args))
    monkeypatch.setattr(writing, "WRITER_TOKENS", 1)
    stages.run(write(tmp_path / "a.jsonl", jsonl(make_texts(100))), out, packing="best-fit", num_shards=20)
    assert len(calls) == 1


def test_rows_that_change_after_packing_are_not_published(stages, source, out):
    def harm(stage):
        if stage == "Pack":
            flip_a_bit(next(out.glob(".shardmill-building/*/scratch/*.rows")), -12)

    with pytest.raises(BuildError, match=r"\.rows has changed"):
        stages.run(source, out, harm, packing="best-fit")
