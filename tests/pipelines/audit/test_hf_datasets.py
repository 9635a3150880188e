"""`export --format datasets`, opened by `datasets` and trained on by TRL."""

import collections

import pytest

from chats import make_chats, write_records
from corpora import jsonl, make_texts, snapshot, write
from shardmill.loader import ShardLoader, ShardReader, ShardStream, ShardTrainer
from shardmill.pipelines.audit import flat, hf_datasets
from shardmill.schemas import ConfigError, documents
from tiny_models import PLAIN_SGD, settings_for, uneven_model
from token_files import in_any_order, read_labelled

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def chats(chat_stages, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    chat_stages.run(
        write_records(folder / "a.jsonl", make_chats(40)), folder / "out", max_seq_len=4096, val_size=4
    )
    return folder / "out"


@pytest.fixture(scope="module")
def prose(stages, tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    stages.run(
        write(folder / "a.jsonl", jsonl(make_texts(99))), folder / "out", packing="best-fit", num_shards=7
    )
    return folder / "out"


def opened(folder):
    from datasets import load_from_disk

    return load_from_disk(folder)


def test_both_functions_open_every_split_of_whole_documents(
    command, chats, prose, out, tmp_path, monkeypatch
):
    from datasets import load_dataset

    monkeypatch.setattr(hf_datasets, "FILE_TOKENS", 3000)
    monkeypatch.setattr(hf_datasets, "_BATCH_TOKENS", 2000)
    monkeypatch.setattr(documents, "STRETCH_TOKENS", 2000)
    for dataset, splits in ((chats, ["train", "validation"]), (prose, ["train"])):
        printed = command("export", dataset, "--format=datasets", "--out", out, "--overwrite").text
        assert len(list(out.glob("train/*.arrow"))) > 1
        for found in (opened(out), load_dataset(str(out), cache_dir=tmp_path / "cache")):
            assert list(found) == splits
            for split in splits:
                assert in_any_order(found[split]) == in_any_order(read_labelled(dataset, split))
                assert all(each["attention_mask"] == [1] * len(each["labels"]) for each in found[split])
        longest = max(len(each["labels"]) for split in splits for each in read_labelled(dataset, split))
        assert f"SFTConfig(max_length={longest})" in printed
        assert snapshot(out / "tokenizer") == snapshot(dataset / "tokenizer")


def test_a_recipe_gives_the_loaders_first_epoch(command, chat_stages, tmp_path, out):
    for name, seed in (("a", 1), ("b", 2), ("c", 3)):
        source = write_records(tmp_path / f"{name}.jsonl", make_chats(40, seed))
        chat_stages.run(source, tmp_path / name, max_seq_len=4096, packing="pad", num_shards=3)
    text = f"data: {tmp_path}/[abc]\nrepeats: {{{tmp_path}/a: 2.5, {tmp_path}/b: 0.3, {tmp_path}/c: 0}}"
    recipe = write(tmp_path / "mix.yaml", text.encode())
    command("export", recipe, "--format=datasets", "--out", out)
    epoch = (batch["input_ids"][batch["attention_mask"] > 0].tolist() for batch in ShardStream(recipe, 1))
    assert collections.Counter(map(tuple, opened(out)["train"]["input_ids"])) == collections.Counter(
        map(tuple, epoch)
    )
    with pytest.raises(ConfigError, match="without weights or max_tokens"):
        command(
            "export", write(recipe, f"{text}\nmax_tokens: 1M".encode()), "--format=datasets", "--out", out
        )


def test_it_replaces_only_an_export_and_only_when_asked(command, prose, out):
    command("export", prose, "--format=datasets", "--out", out)
    with pytest.raises(ConfigError, match="--overwrite"):
        command("export", prose, "--format=datasets", "--out", out)
    with pytest.raises(ConfigError, match="is no export"):
        command("export", prose, "--format=datasets", "--out", prose, "--overwrite")


@pytest.mark.parametrize("format", ["megatron", "nanogpt", "llmc", "datasets"])
def test_each_export_comes_back_unchanged(command, stages, source, tmp_path, out, monkeypatch, format):
    monkeypatch.setattr(flat, "LLMC_TOKENS_PER_FILE", 9000)
    stages.run(source, out, num_shards=5)
    command("export", out, "--format", format, "--out", tmp_path / "export/train")
    dtype = "uint16" if format == "nanogpt" else None
    given = tmp_path / ("export/train" if format == "datasets" else "export")
    stages.run(given, tmp_path / "back", pretokenized=True, token_dtype=dtype, shuffle=False)
    assert [row["input_ids"].tolist() for row in ShardReader(tmp_path / "back")] == [
        row["input_ids"].tolist() for row in ShardReader(out)
    ]
    assert in_any_order(read_labelled(tmp_path / "back")) == in_any_order(read_labelled(out))


def test_conversations_come_back_with_their_masks(command, stages, chats, tmp_path, out):
    command("export", chats, "--format=datasets", "--out", tmp_path / "export")
    stages.run(tmp_path / "export", out, pretokenized=True, max_seq_len=4096)
    assert in_any_order(read_labelled(out)) == in_any_order(read_labelled(chats))


@pytest.mark.integration
@pytest.mark.parametrize("lora", [False, True])
def test_trl_trains_on_our_labels_with_the_loss_of_shard_trainer(command, chats, tmp_path, out, lora):
    from transformers import AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    longest = command("export", chats, "--format=datasets", "--out", out, "--json").values["longest"]
    train, options = opened(out)["train"], {"max_steps": 3, "logging_steps": 1, **PLAIN_SGD}
    tokenizer = AutoTokenizer.from_pretrained(out / "tokenizer")

    def model():
        import peft

        base = uneven_model()
        return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM")) if lora else base

    def losses(trainer):
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    # Each step has all the conversations, so that their order does not matter.
    settings = SFTConfig(
        str(tmp_path / "trl"),
        max_length=longest,
        per_device_train_batch_size=len(train),
        **{"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", **options},
    )
    theirs = SFTTrainer(model(), settings, train_dataset=train, processing_class=tokenizer)
    (batch,) = theirs.get_train_dataloader()
    collated = (
        {name: batch[name][row][mask > 0].tolist() for name in ("input_ids", "labels")}
        for row, mask in enumerate(batch["attention_mask"])
    )
    assert in_any_order(collated) == in_any_order(read_labelled(chats))
    loader = ShardLoader(chats, len(ShardReader(chats)))
    ours = ShardTrainer(model(), settings_for(tmp_path, **options), train_dataset=loader)
    assert losses(theirs) == pytest.approx(losses(ours), rel=1e-3)


def test_a_dataset_that_trains_on_what_another_holds_out_stops_the_export(stages, source, tmp_path, out):
    paths = [str(tmp_path / name) for name in ("holds", "trains")]
    stages.run(source, paths[0], val_size=5)
    stages.run(source, paths[1])
    with pytest.raises(ConfigError, match=r"trains trains on a document that .*holds holds out"):
        hf_datasets.export_datasets(paths, None, str(out), False)
    assert list(out.iterdir()) == []
    assert hf_datasets.export_datasets(paths, "train", str(out), False)["splits"]["train"]["documents"] == 395
