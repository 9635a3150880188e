import pytest

from corpora import write
from layouts import REDPAJAMA
from shardmill.pipelines.cli.flags import make_config
from shardmill.pipelines.sources.formats import choose
from shardmill.pipelines.sources.registry import build_text_source
from shardmill.schemas import ConfigError


@pytest.fixture(autouse=True)
def _in_a_folder_with_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("pile/a.txt", "demo/a.txt", "data/web/a.txt", "data/a.jsonl"):
        write(tmp_path / name, b"a")


def source_of(*words, file=None, **options):
    config = make_config(list(words), file, options, [])
    return config.data_source, config.dataset_name, config.dataset_config, config.revision


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("c4", ("hf", "allenai/c4", "en", None)),
        ("hf://pile", ("hf", "monology/pile-uncopyrighted", None, None)),
        ("me/corpus", ("hf", "me/corpus", None, None)),
        ("hf://datasets/data/web@v1/en/*.gz", ("hf", "data/web/en/*.gz", None, "v1")),
        *(
            (name, ("local", None, None, None))
            for name in ("./pile", "./demo", "data", "data/web/", "data/a.jsonl", "data/b.jsonl", "data/*")
        ),
    ],
)
def test_a_name_means_what_it_can_only_mean(name, source):
    assert source_of(name) == source


def test_a_file_with_any_suffix_that_is_read_is_no_hub_dataset():
    suffixes = [*choose._SUFFIXES, *choose._TOKEN_SUFFIXES, *choose._ARCHIVE_SUFFIXES, *choose._COMPRESSIONS]
    assert [each for each in suffixes if source_of(f"data/c{each}")[0] != "local"] == []


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["pile"], r"write \./pile for the path, or hf://pile"),
        (["demo"], r"write \./demo"),
        (["data/web"], r"write \./data/web for the path"),
        (["redpajama/arxv"], r"Did you mean redpajama/arxiv\?"),
        (["c4", "data"], "must be the only DATASET"),
    ],
)
def test_any_other_name_is_refused(words, cause):
    with pytest.raises(ConfigError, match=cause):
        source_of(*words)


@pytest.mark.parametrize(
    "name", ["redpajama", "hf://redpajama", REDPAJAMA, f"hf://datasets/{REDPAJAMA.lower()}"]
)
def test_redpajama_needs_a_subset_before_anything_is_fetched(name, hub):
    with pytest.raises(ConfigError, match="--dataset-config wikipedia"):
        build_text_source(make_config([name], None, {}, []))
    assert hub.requests == []
    source = build_text_source(make_config([name], None, {"dataset_config": "wikipedia"}, []))
    assert [piece.name for task in source.listing().tasks for piece in task] == ["wikipedia/wiki.jsonl"]


@pytest.mark.parametrize("name", ["redpajama", "RedPajama"])
def test_a_local_folder_named_redpajama_is_that_folder(tmp_path, name):
    write(tmp_path / name / "a.txt", b"a")
    assert source_of(name) == ("local", None, None, None)


def test_dataset_replaces_the_files_corpus_and_flags_win_over_a_preset(tmp_path):
    file = str(write(tmp_path / "c.yaml", b"dataset_name: me/old\ndataset_config: a\nrevision: b\n"))
    assert source_of("me/new", file=file) == ("hf", "me/new", None, None)
    write(tmp_path / "c.yaml", b"dataset_name: allenai/c4\ndataset_config: realnewslike\n")
    assert source_of("allenai/c4", file=file) == ("hf", "allenai/c4", "realnewslike", None)
    assert source_of("c4", dataset_config="realnewslike") == ("hf", "allenai/c4", "realnewslike", None)
