"""The benchmark's text: about 486 MB from Debian 12's packages, and the layouts that it is built from."""

import gzip
import json
import os
import random
import shutil
import string
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

MANUALS = ("linux-doc-6.1", "python3.11-doc", "perl-doc", "dict-gcide", "dict-wn", "dict-foldoc")
TRANSLATIONS = ("manpages-ja", "manpages-zh", "manpages-de", "manpages-ru", "debian-handbook")
KERNEL, KERNEL_BYTES = "linux-source-6.1", 250_000_000
FILES, TINY_FILES, DISTINCT_WORDS = 16, 100_000, 30_000_000
CONVERSATIONS = 100_000

# The suffix of a package's uncompressed text, where it is not Perl's.
_PLAIN = {"python3.11-doc": ".txt", "debian-handbook": ".html"}


class Corpus:
    """`corpus[layout]` is a folder, which is made on first use and kept."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._makers: dict[str, Callable[[Path], None]] = {
            "jsonl": _from_debian,
            "quarter": lambda out: self._link(out, self._files()[::4], 1),
            "gzip": lambda out: self._convert(out, ".json.gz", lambda data: gzip.compress(data, 6)),
            "zstd": lambda out: self._convert(out, ".jsonl.zst", pa.Codec("zstd", 3).compress),
            "parquet": lambda out: self._convert(out, ".parquet", _as_parquet),
            "one-file": lambda out: _join(self._files(), out / "all.jsonl"),
            "tiny-files": self._tiny_files,
            # Copies have no new words, which flatters a tokenizer's cache. `words` is the opposite case.
            "tenfold": lambda out: self._link(out, self._files(), 10),
            "twofold": lambda out: self._link(out, self._files(), 2),
            "twentyfold": lambda out: self._link(out, self._files(), 20),
            "one-gzip": lambda out: _join(self._files("gzip"), out / "all.json.gz"),
            "one-zstd": lambda out: _join(self._files("zstd"), out / "all.jsonl.zst"),
            "tenfold-gzip": lambda out: _join(self._files("gzip") * 10, out / "all.json.gz"),
            "tenfold-megatron": lambda out: self._link(out, self._files("megatron"), 10),
            "earlier": self._earlier,
            "words": _distinct_words,
            "evals": self._evals,
            "chats": self._chats,
        }

    def __getitem__(self, layout: str) -> Path:
        folder, draft = self._root / layout, self._root / f"{layout}.partial"
        if not folder.exists():
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            self._makers[layout](draft)
            draft.rename(folder)
        return folder

    def text_bytes(self) -> int:
        return sum(len(text.encode()) for text in self._texts())

    def _texts(self) -> Iterator[str]:
        return (json.loads(line)["text"] for file in self._files() for line in file.read_bytes().splitlines())

    def _files(self, layout: str = "jsonl") -> list[Path]:
        return sorted(self[layout].iterdir())

    def _link(self, out: Path, files: list[Path], copies: int) -> None:
        for copy in range(copies):
            for file in files:
                os.link(file, out / f"{copy}-{file.name}")

    def _convert(self, out: Path, suffix: str, convert: Callable[[bytes], bytes]) -> None:
        for file in self._files():
            (out / f"{file.stem}{suffix}").write_bytes(convert(file.read_bytes()))

    def _earlier(self, out: Path) -> None:
        """Ten copies, each with the alphabet shifted by another step. A quarter of one is left as it is."""
        for number, file in enumerate(self._files()):
            texts = [json.loads(line)["text"].encode() for line in file.read_bytes().splitlines()]
            for step in range(10 if number % 4 == 0 else 11)[-10:]:
                letters = string.ascii_lowercase.encode()
                shift = bytes.maketrans(letters, letters[step:] + letters[:step])
                records = ({"text": text.translate(shift).decode()} for text in texts)
                (out / f"{step:02d}-{file.name}").write_bytes(_lines(records))

    def _evals(self, out: Path) -> None:
        """10 MB of questions in the corpus's own words. One in a hundred stands in a document as it is."""
        rng, texts, questions, size = random.Random(0), list(self._texts()), [], 0
        while size < 10_000_000:
            words = rng.choice(texts).split()[-60:]
            if rng.random() > 0.01:
                rng.shuffle(words)
            questions.append({"question": " ".join(words)[:1000]})
            size += len(questions[-1]["question"].encode())
        (out / "test.jsonl").write_bytes(_lines(questions))

    def _chats(self, out: Path) -> None:
        """Conversations of one to three exchanges, with about 3 KB of the corpus's text in each."""
        rng, texts = random.Random(0), [text for text in self._texts() if len(text) > 2000]

        def message(role: str, most: int) -> dict[str, str]:
            text = rng.choice(texts)
            start = rng.randrange(len(text) - most)
            return {
                "role": role,
                "content": text[start : start + rng.randrange(most // 4, most)].strip() or "?",
            }

        for file in range(FILES):
            chats = (
                [
                    each
                    for _ in range(rng.randint(1, 3))
                    for each in (message("user", 500), message("assistant", 1900))
                ]
                for _ in range(CONVERSATIONS // FILES)
            )
            (out / f"part-{file:02d}.jsonl").write_bytes(_lines({"messages": each} for each in chats))

    def _tiny_files(self, out: Path) -> None:
        """A document a file. There are a few too few, so the first long ones are halved."""
        texts = list(self._texts())
        for at in [at for at, text in enumerate(texts) if len(text) > 100][: TINY_FILES - len(texts)]:
            texts[at], rest = texts[at][: len(texts[at]) // 2], texts[at][len(texts[at]) // 2 :]
            texts.append(rest)
        for number, text in enumerate(texts):
            (out / f"{number // 1000:03d}").mkdir(exist_ok=True)
            (out / f"{number // 1000:03d}/{number:06d}.jsonl").write_bytes(_lines([{"text": text}]))


def _lines(records: Iterable[object]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def _join(files: list[Path], target: Path) -> None:
    with target.open("wb") as joined:
        joined.writelines(file.read_bytes() for file in files)


def _as_parquet(lines: bytes) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(list(map(json.loads, lines.splitlines()))), sink, row_group_size=1000)
    return bytes(sink.getvalue())


def _distinct_words(out: Path) -> None:
    """Words of seven letters, which spell the multiples of a number that has no factor in common with 26."""
    for file, numbers in enumerate(np.array_split(np.arange(DISTINCT_WORDS), FILES)):
        letters = np.full((len(numbers), 8), ord(" "), np.uint8)
        letters[:, 1:] = ord("a") + (numbers * 2_654_435_761 % 26**7)[:, None] // 26 ** np.arange(7) % 26
        text = letters.tobytes().decode()
        (out / f"{file:02d}.jsonl").write_bytes(
            _lines({"text": text[at : at + 4000]} for at in range(0, len(text), 4000))
        )


def _from_debian(out: Path) -> None:
    rng, package_of = random.Random(0), {}
    for package in (*MANUALS, *TRANSLATIONS, KERNEL):
        with tempfile.TemporaryDirectory(dir=out) as folder:
            if subprocess.run(["apt-get", "download", "-qq", package], cwd=folder).returncode:
                raise SystemExit(
                    "The corpus comes from Debian 12's packages; run `apt-get update` there first."
                )
            subprocess.run(["dpkg-deb", "-x", *Path(folder).glob("*.deb"), folder], check=True)
            if package == KERNEL:
                texts = _c_files(Path(folder))
            else:
                texts = (page for text in _manuals(Path(folder), package) for page in _pages(text, rng))
            package_of |= dict.fromkeys(texts, package)
    shuffled = list(package_of)
    rng.shuffle(shuffled)
    for file in range(FILES):
        records = ({"text": text, "meta": {"source": package_of[text]}} for text in shuffled[file::FILES])
        (out / f"part-{file:02d}.jsonl").write_bytes(_lines(records))


def _manuals(root: Path, package: str) -> Iterator[str]:
    for path in sorted(path for path in root.rglob("*") if path.is_file() and not path.is_symlink()):
        is_man_page = "man" in path.relative_to(root).parts and path.suffix == ".gz"
        if is_man_page or path.name.endswith((".dict.dz", ".rst.gz")):
            yield gzip.decompress(path.read_bytes()).decode(errors="replace")
        elif path.suffix in (".pod", _PLAIN.get(package)):
            yield path.read_bytes().decode(errors="replace")


def _pages(text: str, rng: random.Random) -> Iterator[str]:
    """Whole lines, in the log-normal lengths that web pages have."""
    start = 0
    while start < len(text):
        stop = text.find("\n", start + int(rng.lognormvariate(7.5, 1.1))) + 1 or len(text)
        yield text[start:stop]
        start = stop


def _c_files(root: Path) -> Iterator[str]:
    left = KERNEL_BYTES
    with tarfile.open(next(root.rglob("*.tar.xz")), "r|xz") as archive:
        for member in archive:
            if left < 0:
                return
            if member.name.endswith(".c") and member.size and (file := archive.extractfile(member)):
                yield file.read().decode(errors="replace")
                left -= member.size
