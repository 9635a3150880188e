import gzip
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
import yaml

from corpora import build, jsonl, read_texts, write
from file_reading import read
from layouts import card, tar, zipped
from shardmill.pipelines import LocalLineTextSource
from shardmill.pipelines.sources.archives import peek
from shardmill.pipelines.sources.folders import split_names
from shardmill.schemas import ConfigError, SourceError


def files_of(paths):
    """Each file's one document is its path."""
    return {path: jsonl([path]) if ".json" in path else path.encode() for path in paths}


def lay_out(root, paths, readme=None):
    for path, data in (files_of(paths) | ({"README.md": readme} if readme else {})).items():
        write(root / path, data)
    return root


FORMS = ["folder", "a.zip", "a.tgz"]


def stored(root, form, files):
    if form != "folder":
        return write(root / form, zipped(files) if form == "a.zip" else tar(files, "w:gz"))
    for path, data in files.items():
        write(root / form / path, data)
    return root / form


# Each is the files of train, and those of test.
LAYOUTS = {
    "sharded": (["data/train-00000-of-00001.jsonl"], ["data/test-00000-of-00001.jsonl"]),
    "file names": (["c4-train.0.jsonl", "x/training_2.jsonl"], ["c4-eval.0.jsonl", "x/test.jsonl"]),
    "folders": (["train/a.jsonl", "train/test-drive.jsonl"], ["my_test_set/a.jsonl"]),
}
BEYOND_DATASETS = {
    "a file of no split": (["news.jsonl", "train-times.jsonl"], ["test.jsonl"]),
    "no train": (["contest.jsonl", "news.jsonl"], ["test-1.jsonl"]),
    "the Pile": (["train/00.jsonl"], ["test.jsonl"]),
    "a name that datasets refuses": (
        ["data/c4-train-00000-of-00001.jsonl"],
        ["data/c4-test-00000-of-00001.jsonl"],
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_splits_are_those_of_datasets(tmp_path, name):
    root = lay_out(tmp_path / "d", [path for paths in LAYOUTS[name] for path in paths])
    globs = datasets.data_files.get_data_patterns(str(root))
    for split, files in datasets.data_files.DataFilesDict.from_patterns(globs, str(root)).items():
        assert read(root, split=str(split)) == sorted(file.removeprefix(f"{root}/") for file in files)


@pytest.mark.parametrize("name", LAYOUTS | BEYOND_DATASETS)
@pytest.mark.parametrize("form", FORMS)
def test_only_files_of_another_split_are_left_out(tmp_path, name, form):
    train, test = (LAYOUTS | BEYOND_DATASETS)[name]
    members = files_of(test + train)
    if form == "folder":
        path = lay_out(tmp_path / "my [data]", members)
        assert f"(of the split test): {path}/{test[0]}" in "\n".join(
            LocalLineTextSource(path).listing().notes
        )
    else:
        path = write(tmp_path / form, zipped(members) if form == "a.zip" else tar(members, "w:gz"))
    assert read(path) == train
    assert read(path, split="test") == test
    assert sorted(read(path, split="all")) == sorted(members)


@pytest.mark.parametrize(
    "paths",
    [
        ["news.jsonl", "train-times.jsonl"],
        ["data/part-00000-of-00002.jsonl", "data/part-00001-of-00002.jsonl"],
        ["data/de-00000-of-00001.jsonl", "data/en-00000-of-00001.jsonl"],
    ],
)
def test_a_folder_without_held_out_files_is_read_whole_and_without_datasets(tmp_path, paths):
    script = (
        "import sys; from shardmill.pipelines import LocalLineTextSource as Source; "
        "print(*Source(sys.argv[1]).iter_texts(), 'datasets' in sys.modules)"
    )
    root = lay_out(tmp_path, paths, b"---\nlicense: mit\n---\n")
    assert subprocess.check_output([sys.executable, "-c", script, root], text=True).split() == [
        *paths,
        "False",
    ]


def test_the_hints_cover_every_word_of_datasets():
    for split, words in datasets.data_files.SPLIT_KEYWORDS.items():
        assert all(split_names.may_name_split(f"a_{word}1") for word in words)
        assert all(split_names.may_hold_other_split([f"a_{word}1"]) == (split != "train") for word in words)


def test_named_files_and_globs_are_read_as_given(tmp_path):
    lay_out(tmp_path, ["test/a.jsonl", "train/a.jsonl"])
    assert read(f"{tmp_path}/*") == read(f"{tmp_path}/**/*.jsonl") == ["test/a.jsonl", "train/a.jsonl"]
    assert read(tmp_path / "test") == read(tmp_path / "test/a.jsonl") == ["test/a.jsonl"]


@pytest.mark.parametrize(
    ("paths", "choices"),
    [
        (["test.jsonl"], "test"),
        (
            ["data/train_sft-00000-of-00001.jsonl", "data/test_sft-00000-of-00001.jsonl"],
            "test_sft, train_sft",
        ),
    ],
)
def test_a_folder_without_train_is_refused(tmp_path, paths, choices):
    with pytest.raises(SourceError, match=f"no split 'train'; choose with --split from {choices},"):
        read(lay_out(tmp_path, paths))


def test_an_archive_without_train_is_refused(tmp_path):
    with pytest.raises(SourceError, match="no split 'train'; choose with --split from test,"):
        read(write(tmp_path / "a.tar", tar(files_of(["d/test.jsonl"]))))


def test_an_archives_own_name_gives_a_split_too(tmp_path):
    write(tmp_path / "train.tar", tar(files_of(["dev-notes.txt"])))
    write(tmp_path / "test.tar", tar(files_of(["a.txt"])))
    assert (read(tmp_path), read(tmp_path, split="test")) == (["dev-notes.txt"], ["a.txt"])


@pytest.mark.parametrize(
    ("paths", "left_out"),
    [
        (["test/data.txt", "test/test_a.py", "train/run.py", "zoo.py"], []),
        (["requirements-dev.txt", "test.py", "train.py"], []),
        (["guide.md", "test-plan.md", "training-tips.md"], []),
        (["a.txt", "test/b.txt"], []),
        (["test/pos/1.txt", "train/pos/1.txt", "words.vocab"], ["test/pos/1.txt"]),
        (["test/a.py", "train/a.py"], ["test/a.py"]),
        (["prepare.py", "test/pos/1.txt", "train/pos/1.txt"], ["test/pos/1.txt"]),
        (["a.py", "docs/training/a.md", "test/a.txt", "test/test_a.py"], []),
        (["wiki.test.raw", "wiki.train.raw", "wiki.valid.tokens"], ["wiki.test.raw", "wiki.valid.tokens"]),
        (["test-pilot.story"], []),
    ],
)
def test_a_source_trees_test_folder_is_no_split(tmp_path, paths, left_out):
    for path in (lay_out(tmp_path / "d", paths), write(tmp_path / "a.tgz", tar(files_of(paths), "w:gz"))):
        assert read(path, text_unit="file") == [each for each in paths if each not in left_out]


@pytest.mark.parametrize(
    ("name", "top"),
    [
        ("training-data.tgz", ""),
        ("train_test.tgz", ""),
        ("a.tgz", "train_val/"),
        ("test-data.tgz", "training-data/x/"),
    ],
)
def test_a_name_for_the_whole_archive_does_not_hide_its_splits(tmp_path, caplog, name, top):
    train, test = f"{top}news_train.jsonl", f"{top}news_test.jsonl"
    path = write(tmp_path / name, tar(files_of([test, train]), "w:gz"))
    assert (read(path), read(path, split="test")) == ([train], [test])
    assert not caplog.text


def test_a_splits_own_folder_in_an_archive_still_decides(tmp_path):
    path = write(tmp_path / "a.tar", tar(files_of(["d/x_train/test-drive.jsonl", "d/x_test/a.jsonl"])))
    assert read(path) == ["d/x_train/test-drive.jsonl"]


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


SHARD = "data/train-00000-of-00001.jsonl"


@pytest.mark.parametrize(
    ("form", "paths"),
    [
        ("folder", [SHARD, "test/x.jsonl"]),
        ("folder", [SHARD, "more/c4-validation.jsonl"]),
        ("folder", ["a/train/x.jsonl", "b/x_test.jsonl"]),
        ("folder", ["a.jsonl", "heldout.jsonl"]),
        ("folder", ["a.jsonl", "Hold-Out/b.jsonl"]),
        ("folder", ["a.jsonl", "testset.jsonl"]),
        ("glob", ["a.jsonl", "test.jsonl"]),
        ("files", ["train/a.jsonl", "val/a.jsonl"]),
        ("folder", ["wikiTrain.txt", "wikiTest.txt"]),
        ("folder", ["Latest-Devices.txt", "PTBValidPart.txt"]),
        ("archive", ["wikiTrain.txt", "wikiValid.txt"]),
        ("archive", [SHARD, "data/holdout.jsonl"]),
        ("archive", ["train/a.jsonl", "train/x_dev.jsonl"]),
    ],
)
def test_reading_a_held_out_name_as_train_is_a_warning(tmp_path, caplog, form, paths):
    root = lay_out(tmp_path / "d", paths)
    given = {
        "folder": root,
        "glob": f"{root}/*.jsonl",
        "files": [root / path for path in paths],
        "archive": write(tmp_path / "a.zip", zipped(files_of(paths))),
    }[form]
    assert sorted(read(given)) == sorted(paths)
    [warning] = warnings_in(caplog)
    assert f"{paths[1]}. To leave such files out" in warning
    assert paths[0] not in warning
    assert sorted(read(given, split="all")) == sorted(paths)
    assert warnings_in(caplog) == [warning]


def test_held_out_files_that_are_named_alone_get_no_warning(tmp_path, caplog):
    lay_out(tmp_path, ["test-0.jsonl", "test-1.jsonl"])
    assert len(read(f"{tmp_path}/test-*") + read(tmp_path / "test-0.jsonl")) == 3
    assert not warnings_in(caplog)


def test_splits_with_longer_names_are_left_out_of_an_archive(tmp_path):
    paths = [
        f"d/data/{split}-00000-of-00001.jsonl" for split in ("train_sft", "test_sft", "validation_matched")
    ]
    assert read(write(tmp_path / "a.tar", tar(files_of(paths)))) == paths[:1]


@pytest.mark.integration
def test_a_build_shows_the_warnings_of_folders_and_archives_under_a_limit(tmp_path, out, caplog):
    write(tmp_path / "d/a.zip", zipped({"holdout.jsonl": jsonl(["a"] * 10**5)}))
    write(tmp_path / "d/heldout.jsonl", jsonl("b"))
    build(tmp_path / "d", out, max_tokens=200)
    first, second = warnings_in(caplog)
    assert "d/heldout.jsonl" in first
    assert "a.zip, member holdout.jsonl" in second


def test_a_card_after_the_data_is_heeded_under_a_limit(stages, tmp_path, out, caplog, monkeypatch):
    readme = card({"default": {"train": "b.jsonl", "test": "a.jsonl"}})
    path = write(tmp_path / "a.tgz", tar({"a.jsonl": jsonl(["a"] * 10**5), "README.md": readme}, "w:gz"))
    with pytest.raises(SourceError, match=r"member README\.md is a card"):
        stages.run(path, out, max_tokens=200)
    monkeypatch.setattr(peek, "_MOST_BYTES", 1000)
    stages.run(path, tmp_path / "large", max_tokens=200)
    [warning] = warnings_in(caplog)
    assert "before it meets a dataset card" in warning


def test_a_card_gives_the_splits_even_from_a_folder_below(tmp_path):
    readme = card({"default": {"train": ["a/*", "test-tube.jsonl"], "holdout": "b/*"}})
    lay_out(tmp_path / "d", ["a/1.jsonl", "b/1.jsonl", "c.jsonl", "test-tube.jsonl"], readme)
    for root in (tmp_path, tmp_path / "d"):
        assert read(root) == ["a/1.jsonl", "c.jsonl", "test-tube.jsonl"]
        assert read(root, split="holdout") == ["b/1.jsonl"]


def test_dataset_config_chooses_among_a_cards_configurations(tmp_path):
    configs = [{"config_name": name, "data_dir": name} for name in ("en", "de", "fr")]
    readme = f"---\n{yaml.safe_dump({'configs': configs})}---\n".encode()
    lay_out(tmp_path, ["en/train.jsonl", "en/test.jsonl"], readme)
    assert read(tmp_path) == ["en/train.jsonl"]
    lay_out(tmp_path, ["de/a.jsonl"])
    assert read(tmp_path, dataset_config="de") == ["de/a.jsonl"]
    assert read(tmp_path, dataset_config="en", split="test") == ["en/test.jsonl"]
    for wanted in (None, "fr"):
        with pytest.raises(SourceError, match=r"choose with --dataset-config from en, de$"):
            read(tmp_path, dataset_config=wanted)
    with pytest.raises(ConfigError, match="leave it out"):
        read(tmp_path / "de", dataset_config="de")


@pytest.mark.parametrize("readme", [b"---\nconfigs:\n- en\n---\n", b"---\nconfigs: [\n---\n"])
@pytest.mark.parametrize("form", FORMS)
def test_names_give_the_splits_where_a_card_is_not_valid(tmp_path, caplog, readme, form):
    assert read(stored(tmp_path, form, files_of(["train.jsonl", "test.jsonl"]) | {"README.md": readme})) == [
        "train.jsonl"
    ]
    [warning] = warnings_in(caplog)
    assert "cannot be used" in warning


@pytest.mark.parametrize("form", FORMS)
def test_a_file_that_the_card_does_not_list_is_read_with_a_warning(tmp_path, caplog, form):
    files = files_of(["d/data/test-0.jsonl", "d/data/train-0.jsonl", "outside.jsonl"]) | {
        "d/data/train-1.zip": zipped(files_of(["inner.jsonl"])),
        "d/README.md": card({"default": {"train": "data/train-*", "test": "data/test-*"}}),
    }
    assert len(read(stored(tmp_path, form, files))) == 3
    assert not warnings_in(caplog)
    path = stored(tmp_path, form, files | files_of(["d/raw/all.jsonl", "d/raw/test.jsonl"]))
    assert "d/raw/all.jsonl" in read(path)
    assert read(path, split="test") == ["d/data/test-0.jsonl", "d/raw/test.jsonl"]
    [warning] = warnings_in(caplog)
    assert "1 file as training data, though the dataset's card does not list" in warning
    assert "d/raw/all.jsonl. " in warning


def test_an_unlisted_member_gets_its_warning_under_a_limit(stages, tmp_path, out):
    readme = card({"default": {"train": "train.jsonl"}})
    files = {"all.jsonl": jsonl(["a"] * 10**5), "train.jsonl": jsonl("b"), "README.md": readme}
    [warning] = stages.run(stored(tmp_path, "a.tgz", files), out, max_samples=5).warnings
    assert f"does not list the path: {tmp_path}/a.tgz, member all.jsonl. " in warning


def test_files_that_were_compressed_since_the_card_was_written_get_warnings(tmp_path, caplog):
    lay_out(tmp_path, ["a.jsonl"], card({"default": {"train": "a.jsonl", "test": "b.jsonl"}}))
    write(tmp_path / "b.jsonl.gz", gzip.compress(jsonl("b")))
    assert read(tmp_path) == ["a.jsonl", "b"]
    absent, unlisted = warnings_in(caplog)
    assert "match no file to read: test. " in absent
    assert f"{tmp_path}/b.jsonl.gz" in unlisted
    (tmp_path / "a.jsonl").rename(tmp_path / "c.jsonl")
    assert read(tmp_path) == ["b", "a.jsonl"]
    assert "it lists none of the files: b.jsonl.gz, c.jsonl" in warnings_in(caplog)[2]


@pytest.mark.parametrize("top", ["", "d/"])
@pytest.mark.parametrize("layout", ["pushed", "saved"])
def test_an_archive_has_the_splits_of_any_name_that_datasets_finds_unpacked(tmp_path, layout, top):
    folder, names = tmp_path / "d", ["dev", "ood", "train", "train_extra"]
    if layout == "saved":
        splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in names}
        datasets.DatasetDict(splits).save_to_disk(folder)
        expected = datasets.load_from_disk(folder)
    else:
        lay_out(folder, [f"data/{name}-00000-of-00001.jsonl" for name in names])
        expected = datasets.load_dataset(str(folder), cache_dir=str(tmp_path / "cache"))
    files = sorted(filter(Path.is_file, folder.rglob("*")), key=lambda path: path.suffix == ".json")
    archive = stored(
        tmp_path, "a.tgz", {f"{top}{path.relative_to(folder)}": path.read_bytes() for path in files}
    )
    for name in names:
        assert read(archive, split=name) == read(folder, split=name) == list(expected[name]["text"])


@pytest.mark.parametrize(
    ("names", "kept"), [(["de", "en"], ["de", "en"]), (["ood", "train_sft"], ["train_sft"])]
)
def test_shards_in_an_archive_are_a_split_only_beside_ones_named_for_training(tmp_path, names, kept):
    shards = {f"data/{name}-00000-of-00001.jsonl": jsonl([name]) for name in names}
    assert read(stored(tmp_path, "a.zip", shards)) == kept


@pytest.mark.parametrize(("archive", "member"), [("test.zip", "y.jsonl"), ("more.zip", "test/y.jsonl")])
def test_a_copy_of_a_held_out_member_gets_a_warning(tmp_path, caplog, archive, member):
    write(tmp_path / "train.zip", zipped(files_of(["x.jsonl"])))
    write(tmp_path / archive, zipped({member: jsonl(["y.jsonl"])}))
    lay_out(tmp_path, ["x.jsonl", "y.jsonl"])
    assert read(tmp_path) == read(tmp_path, split="all") == ["x.jsonl", "y.jsonl"]
    [warning] = warnings_in(caplog)
    assert f"held-out data: {tmp_path}/y.jsonl (unpacked from {tmp_path}/{archive}). " in warning


def test_copies_whose_own_names_give_their_splits_get_no_warning(tmp_path, caplog):
    write(tmp_path / "train_test.zip", zipped(files_of(["train.jsonl", "test.jsonl"])))
    assert read(lay_out(tmp_path, ["train.jsonl", "test.jsonl"])) == ["train.jsonl"]
    assert not warnings_in(caplog)


def test_an_archive_of_another_split_beside_others_is_left_out_without_advice(stages, tmp_path, out):
    write(tmp_path / "d/en.zip", zipped(files_of(["train.jsonl", "test.jsonl"])))
    write(tmp_path / "d/only.zip", zipped({"inner.zip": zipped(files_of(["test.jsonl"]))}))
    assert stages.run(tmp_path / "d", out).warnings == [
        f"{tmp_path}/d/only.zip is left out, as it has no split 'train'\n"
        "Passed over 1 (of the split test): inner.zip/test.jsonl",
        "no record was read from 1 file, such as only.zip",
    ]
    assert read_texts(out) == ["train.jsonl"]


def test_a_card_in_an_archive_must_agree_with_the_names(tmp_path):
    def archive(test):
        readme = card({"default": {"train": "data/train-*", "test": f"{test}*"}})
        return write(
            tmp_path / "a.tar",
            tar(files_of(["data/train-0.jsonl", f"{test}0.jsonl"]) | {"README.md": readme}),
        )

    assert read(archive("data/test-")) == ["data/train-0.jsonl"]
    with pytest.raises(SourceError, match=r"member README\.md is a card .* unpack it"):
        read(archive("data/secret-"))


def test_a_bucket_folder_has_splits_too(stages, on_gcs, out):
    for path, data in files_of(["a/1.jsonl", "b/1.jsonl"]).items():
        on_gcs.put(path, data)
    on_gcs.put("a/2.zip", zipped(files_of(["2.jsonl"])))
    on_gcs.put("README.md", card({"default": {"train": "a/*", "test": "b/*"}}))
    stages.run(on_gcs.url, out)
    assert read_texts(out) == ["a/1.jsonl", "2.jsonl"]
