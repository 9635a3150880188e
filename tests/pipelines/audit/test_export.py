import os

import numpy as np
import pytest

from chats import make_chats, write_records
from corpora import EOS, jsonl, make_texts, read_documents, write
from shardmill.pipelines.audit import flat
from shardmill.schemas import ConfigError, DatasetError
from stages import Stages


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("tokenizer", "dtype"), [("openai-community/gpt2", "uint16"), ("FacebookAI/xlm-roberta-base", "int32")]
)
def test_megatron_reads_back_the_same_documents(command, tmp_path, out, tokenizer, dtype):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    # One document spans several shards.
    source = write(tmp_path / "a.jsonl", jsonl([*make_texts(60), "".join(make_texts(90, 1))]))
    Stages(tmp_path / "frozen", tokenizer_path=tokenizer).run(source, out, num_shards=9, val_size=3)
    for split in ("train", "validation"):
        command("export", out, "--format=megatron", "--split", split, "--out", tmp_path / f"v1.{split}")
        exported, documents = IndexedDataset(str(tmp_path / f"v1.{split}")), read_documents(out, split)
        assert [exported[n].tolist() for n in range(len(exported))] == list(documents.values())
        assert exported.document_indices.tolist() == list(range(len(documents) + 1))
        assert exported[0].dtype == dtype


def test_another_packing_is_told_how_to_repack(command, stages, source, out, tmp_path):
    stages.run(source, out, packing="best-fit")
    with pytest.raises(ConfigError, match=f"shardmill build {out} --packing concat"):
        command("export", out, "--out", tmp_path / "data")


def test_a_failed_export_leaves_the_earlier_one(command, stages, source, out, tmp_path):
    manifest, prefix = stages.run(source, out, num_shards=2).manifest, tmp_path / "export/data"
    assert command("export", out, "--out", prefix, "--json").values["tokens"] == manifest.counts.tokens
    with pytest.raises(ConfigError, match="--overwrite"):
        command("export", out, "--out", prefix)
    shard = out / "train/shard-00001-of-00002.arrow"
    write(shard, shard.read_bytes().replace(b"m\0i\0", b"M\0I\0"))
    with pytest.raises(DatasetError, match="checksum"):
        command("export", out, "--out", prefix, "--overwrite")
    assert sorted(os.listdir(prefix.parent)) == ["data.bin", "data.idx"]
    assert os.path.getsize(f"{prefix}.bin") == 2 * manifest.counts.tokens


def stream_of(dataset, split="train"):
    return [each for ids in read_documents(dataset, split).values() for each in ids]


def read_llmc(path):
    magic, version, count, *rest = np.fromfile(path, "<i4", 256).tolist()
    ids = np.fromfile(path, {(20240520, 1): "<u2", (20240801, 7): "<u4"}[magic, version], offset=1024)
    assert (len(ids), set(rest)) == (count, {0})
    return ids.tolist()


def test_the_flat_formats_hold_every_token_and_no_padding(command, stages, source, out, tmp_path):
    assert stages.run(source, out, num_shards=3, val_size=5).manifest.splits["validation"].padding
    for split in ("train", "validation"):
        command("export", out, "--format=nanogpt", "--split", split, "--out", tmp_path / f"{split}.bin")
        command("export", out, "--format=llmc", "--split", split, "--out", tmp_path / f"c_{split}")
        assert np.fromfile(tmp_path / f"{split}.bin", "<u2").tolist() == stream_of(out, split)
        assert read_llmc(tmp_path / f"c_{split}.bin") == stream_of(out, split)


@pytest.mark.parametrize("format", ["nanogpt", "llmc"])
def test_a_flat_file_leaves_no_index_of_an_earlier_export(command, stages, source, out, tmp_path, format):
    stages.run(source, out)
    command("export", out, "--out", tmp_path / "export/train")
    command("export", out, "--format", format, "--out", tmp_path / "export/train", "--overwrite")
    assert os.listdir(tmp_path / "export") == ["train.bin"]


def test_llmc_gets_files_of_one_size_and_none_of_an_earlier_export(command, stages, source, out, monkeypatch):
    tokens, folder = stages.run(source, out, num_shards=3).manifest.counts.tokens, out.parent / "export"
    for count in (1, 7, 2, 1):
        monkeypatch.setattr(flat, "LLMC_TOKENS_PER_FILE", -(-tokens // count))
        command("export", out, "--format=llm.c", "--out", folder / "train", "--overwrite")
        files = list(map(read_llmc, sorted(folder.iterdir())))
        assert [each for ids in files for each in ids] == stream_of(out)
        assert (len(files), {ids[-1] for ids in files}) == (count, {EOS})
        longest = max(map(len, read_documents(out).values()))
        assert all(abs(len(ids) - tokens / count) <= longest for ids in files)
        with pytest.raises(ConfigError, match="--overwrite"):
            command("export", out, "--format=llmc", "--out", folder / "train")


def test_ids_of_32_bits_go_to_llmc_and_never_to_nanogpt(command, stages, source, out, tmp_path, monkeypatch):
    identity = stages.tokenizer.identity.model_copy(update={"vocab_size": 2**17})
    monkeypatch.setattr(stages, "tokenizer", stages.tokenizer.model_copy(update={"identity": identity}))
    assert stages.run(source, out).manifest.dtype == "uint32"
    command("export", out, "--format=llmc", "--out", tmp_path / "wide")
    assert read_llmc(tmp_path / "wide.bin") == stream_of(out)
    with pytest.raises(ConfigError, match="16-bit"):
        command("export", out, "--format=nanogpt", "--out", tmp_path / "narrow")


@pytest.mark.parametrize("format", ["nanogpt", "llmc"])
def test_a_flat_file_never_loses_a_mask(command, chat_stages, out, tmp_path, format):
    chat_stages.run(write_records(tmp_path / "a.jsonl", make_chats(5)), out, max_seq_len=4096)
    with pytest.raises(ConfigError, match="loss masks"):
        command("export", out, "--format", format, "--out", tmp_path / "data")
