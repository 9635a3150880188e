import errno
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from chats import as_shown, assistant, make_chats, read_conversations, user, write_records
from corpora import ROOT, build, jsonl, make_texts, read_manifest, read_rows, run_cli, write
from reference import SMOLLM2
from shardmill.loader import ShardDataset, ShardLoader, ShardStream
from shardmill.schemas import ConfigError

FIXTURE = ROOT / "tests/fixtures/v2/chat"
FIXTURE_CHATS = [
    {"messages": [user("q" * n), assistant("a"), user("r"), assistant("b" * n)][: 2 + n % 2 * 2]}
    for n in range(1, 10)
]


@pytest.fixture(scope="module", params=[(60, "best-fit"), (64, "pad")])
def chats(request, chat_stages, tmp_path_factory):
    """A row of 60 does not start at a byte of the mask."""
    folder, (length, packing) = tmp_path_factory.mktemp("chats"), request.param
    records = [{"messages": [user(f"{n}" * (n % 5)), assistant("a" * (1 + n % 23))]} for n in range(80)]
    source = write_records(folder / "a.jsonl", records)
    chat_stages.run(source, folder / "out", max_seq_len=length, packing=packing, num_shards=3)
    return folder / "out"


def labels_of(dataset):
    rows = read_rows(dataset)
    return np.where([row["loss_mask"] for row in rows], np.array([row["input_ids"] for row in rows]), -100)


def delivered(batches, name="labels"):
    return np.concatenate([np.asarray(batch[name]) for batch in batches])


def test_every_class_gives_no_label_off_the_mask(chats):
    options = {"shuffle": False, "drop_last": False}
    is_packed = read_manifest(chats)["settings"]["packing"] == "best-fit"
    sources = (
        ShardStream(chats, 4, **options),
        ShardLoader(chats, 4, num_workers=2, lanes=1, **options),
        DataLoader(ShardDataset(chats, isolate_documents=is_packed or None, **options), 4),
    )
    expected = sorted(labels_of(chats).tolist())
    for batches in map(list, sources):
        assert sorted(delivered(batches).tolist()) == expected
        assert ("position_ids" in batches[0], "attention_mask" in batches[0]) == (is_packed, not is_packed)


def test_shifted_rows_keep_the_mask(chats):
    batches = list(ShardStream(chats, 4, shift=True, with_ids=True, isolate_documents=False))
    assert np.array_equal(delivered(batches, "targets"), labels_of(chats)[delivered(batches, "row_ids"), 1:])


def test_conversations_are_neither_cut_nor_left_to_see_each_other(chats):
    with pytest.raises(ConfigError, match=r"would cut the conversations.*--max-seq-len 2"):
        ShardStream(chats, 960, seq_len=2)
    if read_manifest(chats)["settings"]["packing"] == "best-fit":
        with pytest.raises(ConfigError, match=r"conversations share the rows.*isolate_documents=True"):
            ShardDataset(chats)


def test_chat_and_plain_datasets_mix(chats, stages, tmp_path, out):
    labels = labels_of(chats)
    stages.run(write(tmp_path / "a.jsonl", jsonl(make_texts(30))), out, max_seq_len=labels.shape[1])
    assert read_manifest(out)["format_version"] == 1
    batch = next(iter(ShardStream({chats: 1, out: 1}, 16, with_ids=True, isolate_documents=True)))
    is_chat = batch["source_ids"] == 0
    assert 0 < is_chat.sum() < 16
    assert np.array_equal(batch["labels"][is_chat], labels[batch["row_ids"][is_chat]])
    plain = ShardStream(out, 1, with_ids=True, isolate_documents=True)
    alone = {each["row_ids"][0]: each["labels"][0] for each in plain}
    assert np.array_equal(batch["labels"][~is_chat], [alone[row] for row in batch["row_ids"][~is_chat]])


def test_masks_are_read_where_files_cannot_be_mapped(chats, refuse):
    script = (
        "import json, sys; from shardmill.loader import ShardStream; "
        "print(json.dumps([row for batch in ShardStream(sys.argv[1], 3, drop_last=False) "
        "for row in batch['labels'].tolist()]))"
    )
    environment = refuse(chats, mmap=errno.ENODEV)
    done = subprocess.run(
        [sys.executable, "-c", script, chats], env=environment, capture_output=True, check=True
    )
    assert sorted(json.loads(done.stdout)) == sorted(labels_of(chats).tolist())


def test_the_fixture_of_format_2_opens_and_its_input_gives_it_again(chat_stages, tmp_path, out):
    assert as_shown(*read_conversations(FIXTURE)[2]) == "^u:qqq$ ^a:[a$] ^u:r$ ^a:[bbb$] "
    assert run_cli("verify", FIXTURE).returncode == 0
    built = chat_stages.run(
        write_records(tmp_path / "chats.jsonl", FIXTURE_CHATS), out, max_seq_len=44, num_shards=2
    )
    assert built.manifest.fingerprint == read_manifest(FIXTURE)["fingerprint"]
    assert read_rows(out) == read_rows(FIXTURE)


@pytest.mark.integration
@pytest.mark.timeout(900)
def test_a_packed_batch_has_the_loss_of_its_conversations_and_the_example_trains(tmp_path, out):
    build(
        write_records(tmp_path / "a.jsonl", make_chats(12)),
        out,
        chat=True,
        tokenizer_path=SMOLLM2,
        special_tokens="text",
        max_seq_len=256,
    )
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)

    @torch.no_grad()
    def summed_loss(model, labels, **inputs):
        logits = model(**inputs).logits[:, :-1].flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum").item()

    batch, conversations = next(iter(ShardLoader(out, 2, with_ids=True))), read_conversations(out)
    doc_ids = [each for row in batch.pop("row_ids") for each in read_rows(out)[row]["doc_ids"]]
    del batch["source_ids"]
    assert len(doc_ids) > 2
    alone = [map(torch.tensor, conversations[each]) for each in doc_ids]
    expected = sum(
        summed_loss(model, ids.masked_fill(~mask, -100)[None], input_ids=ids[None]) for ids, mask in alone
    )
    assert summed_loss(model, **batch) == pytest.approx(expected, rel=1e-5)

    command = [sys.executable, ROOT / "examples/fine_tune.py", out, "--steps=4", "--out", tmp_path / "model"]
    subprocess.run(command, check=True)
    assert summed_loss(AutoModelForCausalLM.from_pretrained(tmp_path / "model"), **batch) < expected
    assert AutoTokenizer.from_pretrained(tmp_path / "model").chat_template
