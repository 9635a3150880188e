"""Flat files and Megatron's, as NumPy and megatron-core write them."""

import gzip
import io
import itertools
import struct
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corpora import EOS, run_cli, snapshot, write
from shardmill.pipelines import LocalLineTextSource
from shardmill.pipelines.sources import tasks
from shardmill.pipelines.sources.formats import flat_ids
from shardmill.pipelines.sources.formats.token_ids import IdsColumn
from shardmill.pipelines.sources.names import source_fields
from shardmill.schemas import SourceError
from token_files import make_documents, read_ids

DOCUMENTS = make_documents(60)
STREAM = list(itertools.chain(*DOCUMENTS))


def npy(ids, dtype="uint16"):
    np.save(buffer := io.BytesIO(), np.array(ids, dtype))
    return buffer.getvalue()


def bare(ids, dtype="uint16"):
    return np.array(ids, dtype).tobytes()


def llmc(ids, dtype="uint16"):
    start = {"uint16": [20240520, 1], "uint32": [20240801, 7]}[dtype]
    return bare([*start, len(ids), *[0] * 253], "int32") + bare(ids, dtype)


def megatron(documents, dtype="uint16", sentence=1000):
    """The .bin and the .idx, by the format's description. An integration test has the real writer."""
    by_document = [[ids[at : at + sentence] for at in range(0, len(ids), sentence)] for ids in documents]
    lengths = np.array([len(each) for sentences in by_document for each in sentences], "int32")
    code = {"uint16": 8, "int32": 4}[dtype]
    index = (
        b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(documents) + 1) + lengths.tobytes()
    )
    index += bare((lengths.cumsum() - lengths) * np.dtype(dtype).itemsize, "int64")
    index += bare(np.cumsum([0, *map(len, by_document)]), "int64")
    return {"a.bin": bare(list(itertools.chain(*documents)), dtype), "a.idx": index}


def zipped(name, data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, data)
    return buffer.getvalue()


@pytest.fixture
def run(stages, tmp_path, out):
    def run(files, named=None, **settings):
        for name, data in files.items():
            write(tmp_path / "corpus" / name, data)
        stages.run(tmp_path / "corpus" / (named or ""), out, pretokenized=True, **settings)
        return read_ids(out)

    return run


@pytest.mark.parametrize(
    ("files", "options"),
    [
        ({"a.npy": npy(STREAM)}, {}),
        ({"A.NPY": npy([STREAM], ">i8")}, {}),
        ({"a.npy": bare(STREAM, "uint32")}, {"token_dtype": "uint32"}),
        ({"a.bin": bare(STREAM, "int64")}, {"token_dtype": "int64"}),
        ({"train.bin": bare(STREAM), "val.bin": bare([1, EOS])}, {"token_dtype": "uint16"}),
        ({"a.bin": llmc(STREAM), "empty.bin": b""}, {}),
        ({"a.bin": llmc(STREAM[:-1], "uint32")}, {"token_dtype": "uint16"}),
        ({"a.npy.gz": gzip.compress(npy(STREAM))}, {}),
        ({"a.zip": zipped("a.npy", npy(STREAM))}, {}),
        (megatron(DOCUMENTS), {}),
        (megatron([ids[:-1] for ids in DOCUMENTS], "int32", sentence=7), {"named": "a.idx"}),
        (megatron([[], *DOCUMENTS, []]), {"named": "*.bin"}),
    ],
)
def test_each_form_gives_the_same_documents(run, files, options):
    assert run(files, **options) == DOCUMENTS


@settings(max_examples=60)
@given(
    documents=st.lists(
        st.lists(st.integers(1, 255), max_size=12).map(lambda ids: [*ids, EOS]), min_size=1, max_size=9
    ),
    form=st.sampled_from([npy, bare, megatron]),
    piece_bytes=st.integers(1, 40),
    block_bytes=st.sampled_from([2, 6, 64]),
)
def test_any_cut_into_pieces_gives_each_document_once(
    tmp_path_factory, documents, form, piece_bytes, block_bytes
):
    folder = tmp_path_factory.mktemp("cut")
    files = (
        megatron(documents, sentence=5)
        if form is megatron
        else {"a.bin": form(np.concatenate(documents).tolist())}
    )
    for name, data in files.items():
        write(folder / name, data)
    (whole,) = LocalLineTextSource(folder, pretokenized=True, token_dtype="uint16").files
    column = IdsColumn("input_ids")
    column.eos_id, column.vocab_size = EOS, 258

    def read(pieces):
        records = (record for piece in pieces for record in piece.records(lambda size: None, [column]))
        return [(record.position, record.fields[column].tolist()) for record in records]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flat_ids, "_BLOCK_BYTES", block_bytes)
        found = read(whole.cut(piece_bytes))
    assert found == read([whole])
    assert [ids for _, ids in found] == documents


def changed(data, at, value):
    return data[:at] + value + data[at + len(value) :]


PAIR = megatron(DOCUMENTS)


@pytest.mark.parametrize(
    ("files", "dtype", "cause"),
    [
        ({"a.bin": bare(STREAM)}, None, "a.bin has no header.*--token-dtype uint16"),
        ({"a.bin": bare(STREAM, "uint32")}, "uint16", "a.bin starts with 0, 0, .*--token-dtype uint32"),
        ({"a.bin": bare(STREAM, "int64")}, "uint32", "a.bin starts with .*--token-dtype int64"),
        ({"a.npy": npy([1, 2, *[EOS] * 16, 3, EOS])}, None, "16 EOS in a row at token 2, which is padding"),
        (megatron([[1, 2], [3, *[EOS] * 16]]), None, "document 2: it is padded with the id 256"),
        (megatron([[*[EOS] * 16, 3]]), None, "document 1: it is padded"),
        ({"a.bin": bare(STREAM[:1000])}, "uint32", "a.bin has the id .* at token 1,.*--token-dtype"),
        ({"a.bin": bare([5, 6, 7] * 9)}, "uint16", r"a.bin has no EOS \(id 256\) at all"),
        ({"a.bin": bare(STREAM)[:-1]}, "uint16", "no whole number of uint16"),
        ({"a.npy": npy(STREAM)[:-2]}, None, "a.npy has .* ids, and its header says .* cut short"),
        ({"a.npy": npy(STREAM)[:40]}, None, "a.npy is cut short"),
        ({"a.bin.gz": gzip.compress(llmc(STREAM)[:-20])}, None, "its header says"),
        ({"a.npy": npy([1, 2, -3, EOS], "int32")}, None, "a.npy has the id -3 at token 2"),
        ({"a.npy": npy([1, 258, EOS])}, None, "the id 258 at token 1, and the tokenizer has only 258"),
        ({"a.npy": npy([[1, EOS], [2, EOS]])}, None, r"shape \(2, 2\)"),
        ({"a.npy": npy([1, EOS], "float32")}, None, "holds float32"),
        (megatron([[1, 2], [3, 999]]), None, "a.bin, document 2: its token 1 has the id 999"),
        (PAIR | {"a.bin": PAIR["a.bin"][:-2]}, None, "a.bin has .* bytes, and .*a.idx says"),
        (PAIR | {"a.idx": megatron(DOCUMENTS[1:])["a.idx"]}, None, "do not belong together"),
        (PAIR | {"a.idx": PAIR["a.idx"][:-8]}, None, "a.idx has .* bytes, and its header says"),
        (PAIR | {"a.idx": changed(PAIR["a.idx"], 38, b"\x09")}, None, "a.idx does not fit"),
        (PAIR | {"a.idx": b"TNTIDX\0\0" + PAIR["a.idx"][8:]}, None, "not an index"),
        ({"a.idx": PAIR["a.idx"]}, None, "a.idx needs the .bin"),
    ],
)
def test_a_flawed_file_stops_the_build_and_is_named(run, files, dtype, cause, out):
    with pytest.raises(SourceError, match=cause):
        run(files, token_dtype=dtype)
    assert not (out / "manifest.json").exists()


@pytest.mark.integration
@pytest.mark.parametrize("files", [PAIR, {"a.npy": npy(STREAM)}], ids=["megatron", "flat"])
def test_verify_compares_with_the_files_and_the_dataset_is_a_source_by_a_relative_name(run, files, out):
    run(files)
    assert "against the source" in (done := run_cli("verify", out, "--source")).stdout, done.stderr
    assert done.returncode == 0
    name, again = f"{out.parent.name}/{out.name}", out.with_name("again")
    run_cli("build", name, "--max-seq-len=99", "--out", again, cwd=out.parent.parent).check_returncode()
    assert sorted(read_ids(again)) == sorted(DOCUMENTS)


def test_a_prefix_of_megatrons_is_taken_for_its_files_and_not_for_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "data/a.idx", PAIR["a.idx"])
    assert source_fields(["data/a"]) == {"data_files": ["data/a.idx"]}


def test_without_the_flag_the_error_names_it(stages, tmp_path, out):
    for name, data in (("a.npy", npy(STREAM)), ("a.jsonl", b'{"input_ids": [1]}\n')):
        with pytest.raises(SourceError, match="--pretokenized"):
            stages.run(write(tmp_path / name, data), out)


@pytest.mark.parametrize("fault", [None, "no-range"])
@pytest.mark.parametrize("files", [PAIR, {"a.bin": llmc(STREAM)}], ids=["megatron", "flat"])
def test_a_url_is_read_in_pieces_to_the_same_shards(
    run, stages, site, out, tmp_path, monkeypatch, files, fault
):
    run(files, named="a.bin")
    for name, data in files.items():
        site.put(name, data)
    site.fault = lambda request: fault if request.path.endswith(tuple(files)) else None
    monkeypatch.setattr(tasks, "piece_size", lambda file: 1000)
    stages.run(f"{site.cdn}/a.bin", tmp_path / "remote", pretokenized=True)
    assert snapshot(tmp_path / "remote/train") == snapshot(out / "train")
    assert fault or len(list((tmp_path / "remote.cache/parts").glob("*.part"))) > 5


@pytest.mark.integration
def test_a_bucket_has_them_too(stages, on_s3, out):
    for name, data in (PAIR | {"b.npy": npy(STREAM)}).items():
        on_s3.put(name, data)
    stages.run([f"{on_s3.url}/a.idx", f"{on_s3.url}/*.npy"], out, pretokenized=True)
    assert read_ids(out) == DOCUMENTS * 2


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_what_megatron_core_wrote_comes_in(stages, tmp_path, out, dtype):
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(str(tmp_path / "web_text_document.bin"), dtype)
    for ids in DOCUMENTS:
        builder.add_document(torch.tensor(ids), [2, len(ids) - 2])
    builder.finalize(str(tmp_path / "web_text_document.idx"))
    stages.run(tmp_path / "web_text_document.idx", out, pretokenized=True)
    assert read_ids(out) == DOCUMENTS
