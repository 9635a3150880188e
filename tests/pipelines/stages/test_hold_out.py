import re

import pytest
import xxhash

from chats import assistant, read_conversations, user, write_records
from corpora import build, jsonl, make_texts, write
from shardmill.schemas import ConfigError, SourceError


@pytest.mark.parametrize("count", [5, 200])
def test_a_fraction_that_holds_out_nothing_stops_and_names_one_that_does(stages, tmp_path, out, count):
    source, done = write(tmp_path / "a.jsonl", jsonl(make_texts(count))), []
    with pytest.raises(ConfigError, match="--val-fraction 1e-06 holds out no document") as caught:
        stages.run(source, out, done.append, val_fraction=1e-6)
    assert done[-1] == "Hold out"
    built = stages.run(
        source, out, val_fraction=re.search(r"Pass --val-fraction (\S+)", str(caught.value))[1]
    )
    assert built.manifest.splits["validation"].documents < 5
    assert built.reused_documents == count


def test_the_real_job_stops_too_and_leaves_no_dataset(source, out):
    with pytest.raises(ConfigError, match="--val-size"):
        build(source, out, val_fraction=1e-30)
    assert not out.exists()


def test_a_corpus_without_text_is_not_blamed_on_the_fraction(stages, tmp_path, out):
    with pytest.raises(SourceError, match="no document has any text"):
        stages.run(write(tmp_path / "a.jsonl", jsonl([""])), out, val_fraction=0.1)


@pytest.mark.parametrize("amount", [{"val_fraction": 0.2}, {"val_size": 30}])
def test_conversations_with_one_first_question_stay_together(chat_stages, tmp_path, out, amount):
    records = [{"messages": [user(f"q{n % 50}"), assistant(f"a{n}")]} for n in range(200)]
    built = chat_stages.run(write_records(tmp_path / "a.jsonl", records), out, dedup="exact", **amount)
    train, held_out = (read_conversations(out, split) for split in ("train", "validation"))
    assert not {n % 50 for n in train} & {n % 50 for n in held_out}
    if "val_size" in amount:
        assert (len(held_out), built.manifest.counts.skipped) == (30, {"validation_copy": 2})
    else:
        assert len(train) + len(held_out) == 200


@pytest.mark.parametrize("amount", [{"val_fraction": 0.2}, {"val_size": 10}])
def test_a_greeting_cannot_take_much_of_the_corpus_out_of_training(chat_stages, tmp_path, out, amount):
    greeting = min((f"Hi {n}" for n in range(999)), key=lambda text: xxhash.xxh3_64_intdigest(text.encode()))
    records = [{"messages": [user(greeting if n % 10 else f"q{n}"), assistant(f"a{n}")]} for n in range(200)]
    with pytest.raises(ConfigError, match="same first question"):
        chat_stages.run(write_records(tmp_path / "a.jsonl", records), out, **amount)
