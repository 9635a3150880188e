import io
import os
import re
import subprocess
import textwrap
import zipfile

import datasets
import pytest
import yaml

from chats import TINY_TEMPLATE, make_chats, write_records
from corpora import SHARDMILL, build, jsonl, read_manifest, read_rows, run_cli, snapshot, write
from shardmill.pipelines.launch.command import build_command
from shardmill.schemas import DataConfig


@pytest.mark.parametrize("streaming", [False, True])
def test_load_dataset_finds_every_row_of_every_split(stages, source, out, tmp_path, monkeypatch, streaming):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    stages.run(source, out, num_shards=7, val_size=20)
    write(out / "train/shard-00000-of-00009.arrow", (out / "train/tail.arrow").read_bytes())
    loaded = datasets.load_dataset(str(out), streaming=streaming, cache_dir=tmp_path / "cache")
    assert {name: list(rows) for name, rows in loaded.items()} == {
        name: read_rows(out, name) for name in ("train", "validation")
    }


def loaded_rows(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    loaded = datasets.load_dataset(str(dataset), cache_dir=tmp_path / "datasets")
    return {name: list(rows) for name, rows in loaded.items()}


@pytest.mark.parametrize("packing", ["chat", "best-fit", "pad"])
@pytest.mark.parametrize("streaming", [False, True])
def test_rows_that_need_labels_open_only_by_a_name_that_says_so(
    stages, chat_stages, source, out, tmp_path, monkeypatch, packing, streaming
):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    stages.run(source, out)
    write(out / "README.md", (out / "README.md").read_bytes() + b"Mine")
    if packing == "chat":
        chats = write_records(tmp_path / "chats.jsonl", make_chats(20))
        chat_stages.run(chats, out, max_seq_len=1024, special_tokens="text", overwrite=True)
    else:
        stages.run(source, out, packing=packing, overwrite=True)
    options = {"streaming": streaming, "cache_dir": tmp_path / "cache"}
    with pytest.raises(ValueError, match=r"(?s)Config name is missing.*not_for_training"):
        datasets.load_dataset(str(out), **options)
    assert list(datasets.load_dataset(str(out), "not_for_training", **options)["train"]) == read_rows(out)
    assert len(list(datasets.load_dataset(str(out), "sources", **options)["train"])) == 1


EDITS = {
    "text": lambda card: card.replace(b"# Tokenized shards", b"# Mine\n\n---\nconfigs: mine"),
    "header": lambda card: card.replace(b"---\n\n", b"license: mit  # Mine\n---\n\n", 1),
    "no last line": lambda card: card.rpartition(b"<!--")[0] + b"Mine",
    "no header": lambda card: b"Mine" + card.split(b"---\n", 2)[2],
    "line ends": lambda card: card.replace(b"\n", b"\r\n") + b"Mine",
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edited_card_keeps_its_words_and_gets_the_new_files(
    stages, source, out, tmp_path, monkeypatch, edit
):
    stages.run(source, out)
    stages.run(source, out, val_size=2, num_shards=3, overwrite=True)
    card = out / "README.md"
    assert b"validation" in card.read_bytes()
    write(card, edited := edit(card.read_bytes()))
    assert stages.run(source, out, num_shards=2, overwrite=True).warnings == []
    assert loaded_rows(out, tmp_path, monkeypatch) == {"train": read_rows(out)}
    assert b"Mine" in card.read_bytes()
    assert card.read_bytes().endswith(edited[edited.index(b" documents, as ") :])


def test_a_readme_that_is_no_card_is_left_alone_and_the_dataset_still_loads(
    stages, tmp_path, out, monkeypatch, texts
):
    notes = write(out / "README.md", b"Private notes")
    source = write(tmp_path / "twice.jsonl", jsonl(texts * 2))
    stages.run(source, out, num_shards=2)
    assert stages.run(source, out, num_shards=7, val_size=20, dedup="exact", overwrite=True).warnings == []
    assert notes.read_bytes() == b"Private notes"
    assert loaded_rows(out, tmp_path, monkeypatch) == {
        name: read_rows(out, name) for name in ("train", "validation")
    }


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


@pytest.mark.integration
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


@pytest.mark.integration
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


@pytest.mark.integration
def test_the_card_of_a_repack_names_defaults_that_replace_the_sources_settings(stages, source, tmp_path, out):
    stages.run(source, tmp_path / "old", max_seq_len=512, packing="best-fit")
    assert (
        run_cli("build", tmp_path / "old", "--max-seq-len=2048", "--packing=concat", "--out", out).returncode
        == 0
    )
    assert snapshot(build_again(out, tmp_path, CORPUS=tmp_path / "old")) == snapshot(out)


@pytest.mark.parametrize(
    ("columns", "flags"),
    [("text", []), (("text",), []), (("text", "a b"), ["--text-column text", "--text-column 'a b'"])],
)
def test_a_setting_with_several_values_repeats_its_flag(columns, flags):
    config = DataConfig().model_copy(update={"text_column": columns})
    assert build_command(config, "local", None, [], False)[1:] == flags


@pytest.mark.integration
def test_no_secret_reaches_a_file_a_report_or_the_log(hub, tmp_path, out, texts, monkeypatch):
    def signed(path, data):
        return hub.put(path, data).replace("//", "//me:SECRET@") + "?token=SECRET#SECRET"

    monkeypatch.setenv("HF_TOKEN", "hf_SECRET")
    questions = [f"Why did {count} grey millers walk into the windy mill?" for count in range(3)]
    hub.repos["lab/exam"] = {"a/test.jsonl": jsonl(questions[:1]), "b/test.jsonl": jsonl(questions[1:2])}
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as members:
        members.writestr("b.jsonl", jsonl([*questions, texts[0]]) + b"{\n")
        members.writestr("README.md", "about")
    corpus = [signed("a.jsonl", jsonl(texts) + b"{\n"), signed("b.zip", archive.getvalue())]
    url = signed("exam.jsonl", jsonl(questions[2:]))
    benchmarks = [url, url, "hf://lab/exam/b", url + "2", "hf://lab/exam/a"]
    flags = ["--tokenizer=bytes", "--dedup=exact", "--on-error=skip", "--workers=1"]
    flags += [f"--decontaminate={each}" for each in benchmarks]
    hub.fault = lambda request: "drop" if len(hub.asked("^/a.jsonl")) == 2 else None
    runs = [
        run_cli("build", *corpus, "--out", out, *flags),
        run_cli("inspect", out, "--dropped", "--json"),
        run_cli("report", out, "--out", tmp_path / "report.html"),
    ]
    assert [done.returncode for done in runs] == [0, 0, 0], runs
    assert read_manifest(out)["counts"]["skipped"] == {"malformed": 2, "contaminated": 3, "duplicate": 1}
    assert [done for done in runs if "SECRET" in done.stdout + done.stderr] == []
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()] == []
    command = (out / "README.md").read_text().partition("This builds it again")[2]
    assert re.findall(r"--decontaminate (\S+)", command) == [
        "exam.jsonl",
        "hf://lab/exam/b",
        "exam.jsonl",
        "hf://lab/exam/a",
    ]
