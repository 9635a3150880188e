"""`load.py LOADER FOLDER WORKERS [first]`: print the tokens a second of a shuffled epoch, in batches of 32.

That is a later epoch or, with `first`, the first, in which the files are mapped and their checksums read.
FOLDER has our dataset in `shardmill`, and its rows in `rows.npy`. A peer's copy is made there on first use.
shardmill and the bare gather give three int64 tensors. Peers give only the ids, in whatever type they like.
"""

import itertools
import shutil
import sys
import time
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

BATCH_SIZE, MAX_SEQ_LEN = 32, 2048

Epoch = Callable[[], Iterable[Any]]
"""Gives each batch's ids."""


def _with_workers(workers: int) -> dict[str, Any]:
    return {"batch_size": BATCH_SIZE, "num_workers": workers, "persistent_workers": workers > 0}


def _converted(folder: Path, name: str, convert: Callable[[Any, Path], None]) -> str:
    if not (folder / f"{name}.ready").exists():
        shutil.rmtree(folder / name, ignore_errors=True)
        (folder / name).mkdir()
        convert(np.load(folder / "rows.npy", mmap_mode="r"), folder / name)
        (folder / f"{name}.ready").touch()
    return str(folder / name)


def shardmill(folder: Path, workers: int, **options: Any) -> Epoch:
    from shardmill.loader import ShardLoader

    loader = ShardLoader(folder / "shardmill", **_with_workers(workers), **options)
    return lambda: (batch["input_ids"] for batch in loader)


def isolating(folder: Path, workers: int) -> Epoch:
    return shardmill(folder, workers, isolate_documents=True)


def unchecked(folder: Path, workers: int) -> Epoch:
    return shardmill(folder, workers, verify_checksums=False)


def bare(folder: Path, workers: int) -> Epoch:
    """The floor: NumPy gathers from one map, with no order to resume, padding or checks."""
    rows = np.asarray(np.load(folder / "rows.npy", mmap_mode="r"))

    def epoch() -> Iterator[torch.Tensor]:
        order = np.random.default_rng().permutation(len(rows))
        for start in range(0, len(rows), BATCH_SIZE):
            ids = rows[order[start : start + BATCH_SIZE]]
            ones = np.empty(ids.shape, np.int64)
            ones.fill(1)
            tensors = [torch.from_numpy(each) for each in (ids.astype(np.int64), ids.astype(np.int64), ones)]
            yield tensors[0]

    return epoch


def datasets(folder: Path, workers: int) -> Epoch:
    import datasets
    import pyarrow as pa

    def convert(rows: Any, out: Path) -> None:
        column = pa.FixedSizeListArray.from_arrays(rows.reshape(-1), MAX_SEQ_LEN)
        datasets.Dataset(pa.table({"input_ids": column})).save_to_disk(out)

    rows = datasets.load_from_disk(_converted(folder, "datasets", convert)).with_format("numpy")
    # Asking for a whole batch at once is far quicker than collating rows.
    batches = torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(rows), BATCH_SIZE, False)
    loader = DataLoader(rows, sampler=batches, **_with_workers(workers) | {"batch_size": None})
    return lambda: (batch["input_ids"] for batch in loader)


def _stretch(task: tuple[str, int]) -> Iterator[Any]:
    yield np.load(task[0], mmap_mode="r")[task[1] : task[1] + 1024].reshape(-1).copy()


def litdata(folder: Path, workers: int) -> Epoch:
    import litdata

    def convert(rows: Any, out: Path) -> None:
        tasks = [(str(folder / "rows.npy"), start) for start in range(0, len(rows), 1024)]
        size = MAX_SEQ_LEN * 8192
        litdata.optimize(
            _stretch, tasks, str(out), chunk_size=size, num_workers=1, item_loader=litdata.TokensLoader()
        )

    path = _converted(folder, "litdata", convert)
    rows = litdata.StreamingDataset(
        path, item_loader=litdata.TokensLoader(block_size=MAX_SEQ_LEN), shuffle=True
    )
    loader = DataLoader(rows, **_with_workers(workers))
    return lambda: loader


def datatrove(folder: Path, workers: int) -> Epoch:
    """It is made to read in order, so only its files are shuffled."""
    from datatrove.utils.dataset import DatatroveFolderDataset

    def convert(rows: Any, out: Path) -> None:
        for number, stretch in enumerate(np.array_split(rows, 64)):
            stretch.tofile(out / f"{number}.ds")

    path = _converted(folder, "datatrove", convert)
    rows = DatatroveFolderDataset(path, MAX_SEQ_LEN - 1, filename_pattern="*.ds", shuffle=True)
    loader = DataLoader(rows, **_with_workers(workers))
    return lambda: (batch["input_ids"] for batch in loader)


def mosaic(folder: Path, workers: int) -> Epoch:
    # Its ready-made datasets import torchvision, which needs one particular build of torch.
    sys.modules.update(
        {
            name: types.ModuleType(name)
            for name in ("streaming.vision", "streaming.text", "streaming.multimodal")
        }
    )
    import streaming

    def convert(rows: Any, out: Path) -> None:
        with streaming.MDSWriter(out=str(out), columns={"ids": f"ndarray:uint16:{MAX_SEQ_LEN}"}) as writer:
            for row in rows:
                writer.write({"ids": np.array(row)})

    rows = streaming.StreamingDataset(
        local=_converted(folder, "mosaic", convert), shuffle=True, batch_size=BATCH_SIZE
    )
    loader = DataLoader(rows, **_with_workers(workers))
    return lambda: (batch["ids"] for batch in loader)


def tokens_per_second(epoch: Epoch) -> float:
    """Over two seconds, after a first epoch to warm up. A slow loader's is cut short after four."""
    started = time.perf_counter()
    for _ in epoch():
        if time.perf_counter() > started + 4:
            break
    batches = itertools.chain.from_iterable(epoch() for _ in itertools.count())
    next(batches)
    started, tokens = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < 2:
        ids = next(batches)
        tokens += ids.shape[0] * ids.shape[1]
    return tokens / seconds


def first_tokens_per_second(epoch: Epoch) -> float:
    started = time.perf_counter()
    return sum(ids.shape[0] * ids.shape[1] for ids in epoch()) / (time.perf_counter() - started)


if __name__ == "__main__":
    loaders = (shardmill, isolating, unchecked, bare, datasets, litdata, datatrove, mosaic)
    loader = {each.__name__: each for each in loaders}[sys.argv[1]]
    measure = first_tokens_per_second if sys.argv[4:] == ["first"] else tokens_per_second
    print(measure(loader(Path(sys.argv[2]), int(sys.argv[3]))))
