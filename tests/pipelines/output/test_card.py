import os
import subprocess
import textwrap

import datasets
import pytest
import yaml

from chats import TINY_TEMPLATE, make_chats, write_records
from corpora import SHARDMILL, build, jsonl, read_manifest, read_rows, snapshot, write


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


def test_the_card_counts_what_was_left_out_without_any_cleaning(stages, tmp_path, out):
    stages.run(write(tmp_path / "pages.jsonl", jsonl(["a page of text " * 20, "", "another " * 20])), out)
    assert "3 records were read. Left out: 1 `empty`." in (out / "README.md").read_text()


def build_again(dataset, folder, **words):
    """Run the card's command in bash, with `words` for its placeholders."""
    card = (dataset / "README.md").read_text()
    command = textwrap.dedent(card.partition("This builds it again:\n\n")[2].partition("\n\n")[0])
    for placeholder, word in (words | {"DIR": "again"}).items():
        command = command.replace(f" {placeholder}", f" {word}", 1)
    path = f"{os.path.dirname(SHARDMILL)}:{os.environ['PATH']}"
    subprocess.run(["bash", "-c", command], cwd=folder, env=os.environ | {"PATH": path}, check=True)
    return folder / "again"


def test_the_card_pins_a_hub_corpus_and_its_command_gives_the_same_bytes(hub, tmp_path, out, texts):
    hub.repos["lab/pages"] = {"train.jsonl": jsonl(texts, "body")}
    hub.repos["lab/exam"] = {"a/test.jsonl": jsonl([texts[1] * 9]), "b/test.jsonl": jsonl(texts[2:50])}
    hub.info["lab/pages"] = {"cardData": {"license": "odc-by"}}
    settings = {
        "template": "it's\t{{ body }}\n$HOME \\",
        "where": 'body != "$(x)"',
        "decontaminate": "hf://lab/exam/a",
    }
    build([], out, dataset_name="lab/pages", eos=False, seed=3, shard_size="4kB", dedup="exact", **settings)
    card = (out / "README.md").read_text()
    header = yaml.safe_load(card.split("---")[1])
    assert (header["license"], header["source_datasets"]) == (["odc-by"], ["lab/pages"])
    assert f"--revision {hub.commit('lab/pages')}" in card
    assert snapshot(build_again(out, tmp_path)) == snapshot(out)


def test_the_card_has_no_path_or_secret_and_still_builds_the_dataset(site, tmp_path, out):
    chats = write_records(tmp_path / "chats.jsonl", make_chats(20))
    url = site.put("private/chats.jsonl", chats.read_bytes()).replace("//", "//me:password@") + "?sig=secret"
    template = write(tmp_path / "template.jinja", TINY_TEMPLATE.encode())
    build(url, out, chat=True, chat_template=template, max_seq_len=4096, chat_template_kwargs={"a": "'"})
    card = (out / "README.md").read_text()
    assert [
        word for word in (str(tmp_path), "127.0.0.1", "private", "password", "secret") if word in card
    ] == []
    again = build_again(out, tmp_path, CORPUS=chats, THIS_DATASET=out)
    assert read_manifest(again)["fingerprint"] == read_manifest(out)["fingerprint"]
