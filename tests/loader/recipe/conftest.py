import shutil

import pytest

from cleaning import write_records

SIZES = {"web/art/high": 10, "web/art/low": 30, "web/news/high": 20, "web/news/low": 40, "code/py": 25}


@pytest.fixture(scope="package")
def months(stages, make_dataset, tmp_path_factory):
    """A folder with `out/jan`, which has the partitions of `SIZES`, and `out/feb`, with 15 rows and none."""
    folder = tmp_path_factory.mktemp("months")
    names = [name for name, rows in SIZES.items() for _ in range(rows)]
    records = [{"text": f"row {number:05d} of it", "name": name} for number, name in enumerate(names)]
    write_records(folder / "jan.jsonl", records)
    stages.run(folder / "jan.jsonl", folder / "out/jan", max_seq_len=16, partition_by="{{ name }}")
    shutil.rmtree(folder / "out/jan.cache")
    make_dataset(15, 2, 1000).rename(folder / "out/feb")
    return folder


@pytest.fixture
def in_months(months, monkeypatch):
    monkeypatch.chdir(months)
