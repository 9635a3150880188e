import functools
import os

import hypothesis
import pytest

import old_packages
import refusing
import seaweed
import stores
from chats import TINY_TEMPLATE
from corpora import ROOT, jsonl, make_texts, write
from layouts import add_presets
from stages import Stages
from stand_in import StandIn

# Cloud clients must never go looking for credentials at a metadata address.
os.environ |= {"NO_GCE_CHECK": "true", "AWS_EC2_METADATA_DISABLED": "true"}
# Containers often forbid bytecode files. Each of the tests' processes would then compile its imports anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Tests run side by side, and torch's idle threads would spin on the cores that the others need.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Each run freezes its tokenizers afresh, for all its processes, but shares the user's downloads."""
    cache = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    os.environ.setdefault("HF_HOME", os.path.join(cache, "huggingface"))
    own = tmp_path_factory.getbasetemp()
    os.environ["XDG_CACHE_HOME"] = str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache")


@pytest.fixture(scope="session")
def stages(tmp_path_factory, _private_cache):
    return Stages(tmp_path_factory.mktemp("bytes"), tokenizer_path="bytes")


@pytest.fixture(scope="session")
def chat_stages(tmp_path_factory, _private_cache):
    """The built-in tokenizer, with the template `chats.TINY_TEMPLATE`."""
    folder = tmp_path_factory.mktemp("chat")
    template = write(folder / "template.jinja", TINY_TEMPLATE.encode())
    return Stages(folder, tokenizer_path="bytes", chat=True, chat_template=template)


@pytest.fixture(scope="session")
def fast_python():
    """The workers' environment, with tokenizers 1.x."""
    python = ROOT / ".venv/worker/bin/python"
    if not python.exists():
        pytest.skip("run `make worker` first, as `make test` does")
    return str(python)


@pytest.fixture(scope="session")
def old_environment(tmp_path_factory):
    """The folder of a training environment with transformers 4.57, and then our wheel."""
    return old_packages.shared_environment(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """`family(name)` is the folder of a small tokenizer of that family."""
    from families import save_family

    return functools.cache(lambda name: save_family(name, tmp_path_factory.mktemp("family") / name))


@pytest.fixture(scope="session")
def make_dataset(stages, tmp_path_factory):
    """A dataset of rows of 16 tokens, numbered from `first`. From 0, the last is padded."""

    def make(rows, num_shards, first=0, **settings):
        folder = tmp_path_factory.mktemp("dataset")
        texts = [f"row {n:05d} of it" for n in range(first, first + rows)]
        if not first:
            texts[-1] = "last"
        source = write(folder / "rows.jsonl", jsonl(texts))
        stages.run(source, folder / "out", max_seq_len=16, num_shards=num_shards, shuffle=False, **settings)
        return folder / "out"

    return make


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    yield from seaweed.serve(tmp_path_factory.mktemp("seaweed"))


@pytest.fixture(scope="session")
def gcs(tmp_path_factory):
    yield from stores.serve_gcs(tmp_path_factory.mktemp("gcs"))


@pytest.fixture(scope="session")
def refuse(tmp_path_factory):
    """`refuse(folder, mmap=errno, flock=errno)` is the environment of a process to which those fail there."""
    return refusing.compile_library(tmp_path_factory.mktemp("refusing"))


@pytest.fixture
def on_gcs(gcs, monkeypatch):
    """An empty folder on the emulator."""
    return gcs.use(monkeypatch)


@pytest.fixture
def on_s3(s3, monkeypatch):
    """An empty folder on SeaweedFS."""
    s3.use(monkeypatch)
    return stores.Folder(s3.storage, "s3")


@pytest.fixture
def site():
    site = StandIn()
    yield site
    site.close()


@pytest.fixture
def hub(site, monkeypatch, tmp_path):
    """For the processes that a test starts. This one's huggingface_hub may have read its settings already."""
    monkeypatch.setenv("HF_ENDPOINT", site.hub)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    for name in ("RED_PAJAMA_DATA_DIR", "HF_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    add_presets(site)
    return site


@pytest.fixture
def texts():
    return make_texts(200)


@pytest.fixture
def source(tmp_path, texts):
    return write(tmp_path / "corpus.jsonl", jsonl(texts))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
