import datasets
import pytest

from corpora import read_rows, write


@pytest.mark.parametrize("streaming", [False, True])
def test_load_dataset_finds_every_row_of_every_split(stages, source, out, tmp_path, monkeypatch, streaming):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    stages.run(source, out, num_shards=7, val_size=20)
    write(out / "train/shard-00000-of-00009.arrow", (out / "train/tail.arrow").read_bytes())
    loaded = datasets.load_dataset(str(out), streaming=streaming, cache_dir=tmp_path / "cache")
    assert {name: list(rows) for name, rows in loaded.items()} == {
        name: read_rows(out, name) for name in ("train", "validation")
    }


def test_a_card_is_renewed_until_somebody_edits_it(stages, source, out):
    stages.run(source, out)
    assert stages.run(source, out, val_size=2, overwrite=True).warnings == []
    card = (out / "README.md").read_bytes()
    assert b"validation" in card
    write(out / "README.md", edited := card.replace(b"# Tokenized shards", b"# Mine"))
    assert stages.run(source, out, val_size=2, seed=1, overwrite=True).warnings == []
    assert "does not list this dataset's files" in stages.run(source, out, overwrite=True).warnings[0]
    assert (out / "README.md").read_bytes() == edited
