import os

import pytest

from corpora import jsonl, make_texts, read_documents, write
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
    with pytest.raises(ConfigError, match=r"--packing concat.*nothing is tokenized again"):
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
