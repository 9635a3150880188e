"""What is measured of a build, and against which target."""

import json
from collections.abc import Iterator

import pyarrow as pa

import similarity
from contenders import HERE, Bench
from measure import run
from ratio import Ratio

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def speed(bench: Bench) -> Iterator[Ratio]:
    layouts = ("gzip", "one-gzip", "zstd", "one-zstd")
    contenders = {
        "bare": bench.peer("bare", "jsonl"),
        "jsonl": bench.ours("jsonl"),
        "bare, quarter": bench.peer("bare", "quarter"),
        "quarter": bench.ours("quarter"),
        **{layout: bench.ours(layout) for layout in layouts},
    }
    bench.build("quarter")  # Downloads and freezes the tokenizer.
    took = bench.journal.in_turn(contenders, bench.rounds)
    yield Ratio("Whole build: shardmill / bare script", took["jsonl"], took["bare"], "s", "at most 1.5")
    added = took["jsonl"] - took["quarter"], took["bare"] - took["bare, quarter"]
    yield Ratio("Added time: shardmill / bare script", *added, "s", "at most 1.2")
    for name in ("gzip", "zstd"):
        yield Ratio(f"16 files: {name} / plain", took[name], took["jsonl"], "s", "at most 1.25")
        yield Ratio(f"One {name} file / 16", took[f"one-{name}"], took[name], "s", "at most 1.15")


def build(bench: Bench) -> Iterator[Ratio]:
    smollm2 = ("--tokenizer", SMOLLM2)
    on_1x = (*smollm2, "--engine=tokenizers", "--worker-python", bench.python("worker"))
    against_plain = {
        "Parquet / JSON Lines": (bench.ours("parquet"), 1.25),
        "one file / 16": (bench.ours("one-file"), 1.25),
        "100,000 files / 16": (bench.ours("tiny-files"), 3),
        "best-fit / concat": (bench.ours("jsonl", "--packing=best-fit"), 1.25),
        "SmolLM2 / GPT-2": (bench.ours("jsonl", *smollm2), 2),
        "SmolLM2 on tokenizers 1.x / GPT-2": (bench.ours("jsonl", *on_1x), 2),
    }
    peers = {name: bench.peer(name, "jsonl") for name in ("datatrove", "datasets")}
    contenders = {
        "bare": bench.peer("bare", "jsonl"),
        "jsonl": bench.ours("jsonl"),
        "quarter": bench.ours("quarter"),
        "one worker": bench.ours("jsonl", "--workers=1"),
        "one worker, quarter": bench.ours("quarter", "--workers=1"),
        **{name: contender for name, (contender, _) in against_plain.items()},
    }
    for options in ((), smollm2, on_1x):  # Downloads and freezes the tokenizers.
        bench.build("quarter", *options)
    took = bench.journal.in_turn(contenders | peers, bench.rounds, dict.fromkeys(peers, bench.slow_rounds))
    yield Ratio("Build: shardmill / bare script", took["jsonl"], took["bare"], "s")
    for peer in sorted(took.keys() & peers.keys()):
        yield Ratio(f"Build: {peer} / shardmill", took[peer], took["jsonl"], "s", "at least 25")
    added = took["one worker"] - took["one worker, quarter"], took["jsonl"] - took["quarter"]
    yield Ratio("Added time: one worker / two", *added, "s", "at least 1.8")
    for name, (_, most) in against_plain.items():
        yield Ratio(f"Build: {name}", took[name], took["jsonl"], "s", f"at most {most}")


def clean(bench: Bench) -> Iterator[Ratio]:
    filtering = ("--where=meta.source != 'dict-foldoc'", r"--template={{ meta.source }}\n\n{{ text }}")
    decontaminate, near = ("--decontaminate", bench.corpus["evals"]), "--dedup=near"
    everything = (*filtering, *decontaminate, near)
    recipes = {
        "--where and --template": (filtering, 1.3),
        "--dedup exact": (("--dedup=exact",), 1.15),
        "--decontaminate": (decontaminate, 1.8),
        "--dedup near": ((near,), 1.7),
        "all together": (everything, 2.5),
    }
    bench.build("quarter")
    contenders = {name: bench.ours("jsonl", *options) for name, (options, _) in recipes.items()}
    took = bench.journal.in_turn({"plain": bench.ours("jsonl"), **contenders}, bench.rounds)
    for name, (_, most) in recipes.items():
        yield Ratio(f"Cleaning: {name} / plain", took[name], took["plain"], "s", f"at most {most}")

    seconds, peaks = zip(
        *(bench.watched(name, name, *everything) for name in ("tenfold", "jsonl")), strict=True
    )
    yield Ratio("Cleaning: ten times the documents / once", *seconds, "s", "at most 11")
    yield Ratio("Cleaning: peak memory of those / 1 GB", max(peaks), 1000, "MB", "at most 1")
    if bench.slow_rounds:
        least, pairs, found = bench.journal.once("similarity", lambda: _against_truth(bench))
        yield Ratio(
            "Near duplicates: least similarity to the kept one / 0.5", 100 * least, 50, "%", "at least 1"
        )
        yield Ratio("Near duplicates: pairs above 0.85 found / all", found, pairs, "pairs", "at least 0.95")
        theirs, removed, both = bench.journal.once("datatrove", lambda: _against_minhash(bench))
        yield Ratio(
            "Cleaning: datatrove's MinHash / --dedup near", theirs, took["--dedup near"], "s", "at least 20"
        )
        for name, count in removed.items():
            yield Ratio(f"Near duplicates: removed by both / by {name}", both, count, "documents")


def _near_duplicates(bench: Bench) -> dict[int, int]:
    """For each document that is dropped, the one that is kept."""
    bench.build("jsonl", "--dedup=near")
    lists = (bench.work / "scratch/out/dropped").glob("*.arrow")
    rows = (row for path in lists for row in pa.ipc.open_stream(path).read_all().to_pylist())
    return {row["doc_id"]: row["kept_doc_id"] for row in rows}


def _against_truth(bench: Bench) -> tuple[float, int, int]:
    """The least similarity of a dropped document, the close pairs, and those of which at most one is left."""
    kept_for, documents = _near_duplicates(bench), similarity.read_grams(bench.corpus["jsonl"])
    least = min(similarity.jaccard(documents[one], documents[other]) for one, other in kept_for.items())
    are_found = [bool(kept_for.keys() & pair) for pair in similarity.pairs_above(documents, 0.85)]
    return least, len(are_found), sum(are_found)


def _against_minhash(bench: Bench) -> tuple[float, dict[str, int], int]:
    """datatrove's seconds, how many documents each removes, and how many both do."""
    ours = set(_near_duplicates(bench))
    done = run(bench.python("peers"), HERE / "peer_minhash.py", bench.corpus["jsonl"], bench.scratch())
    theirs = set(json.loads(done.stdout.splitlines()[-1]))
    return done.seconds, {"shardmill": len(ours), "datatrove": len(theirs)}, len(ours & theirs)


def chat(bench: Bench) -> Iterator[Ratio]:
    """TRL has one round, since it takes minutes."""
    options = ("--chat", "--tokenizer", SMOLLM2, "--max-seq-len=4096")
    _, peak = bench.watched("chat", "chats", *options)  # It also freezes the tokenizer.
    ours = bench.journal.in_turn({"chat": bench.ours("chats", *options)}, bench.rounds)["chat"]
    yield Ratio("Chat: peak memory / 1 GB", peak, 1000, "MB", "at most 1")
    if bench.slow_rounds:
        command = (bench.python("peers"), HERE / "peer_sft.py", bench.corpus["chats"], bench.scratch())
        theirs = bench.journal.once("TRL", lambda: run(*command, SMOLLM2, 4096).seconds)
        yield Ratio("Chat: TRL's SFTTrainer / shardmill", theirs, ours, "s", "at least 5")


def partitions(bench: Bench) -> Iterator[Ratio]:
    """By its length, each document goes to one of 300, so every part of the corpus has all of them."""
    partitioned, near = "--partition-by={{ _tokens % 20 }}/{{ _tokens // 20 % 15 }}", "--dedup=near"
    bench.build("quarter")
    earlier = bench.work / "earlier"
    if not (earlier / "manifest.json").exists():  # Only its index is used, so its rows are short.
        bench.build("earlier", near, "--tokenizer=bytes", "--packing=pad", "--max-seq-len=8", out=earlier)
    contenders = {
        "plain": bench.ours("jsonl"),
        "partitioned": bench.ours("jsonl", partitioned),
        "near": bench.ours("jsonl", near),
        "against": bench.ours("jsonl", near, "--dedup-against", earlier),
    }
    took = bench.journal.in_turn(contenders, bench.rounds)
    yield Ratio("300 partitions / plain", took["partitioned"], took["plain"], "s", "at most 1.4")
    yield Ratio(
        "--dedup-against ten times the text / without", took["against"], took["near"], "s", "at most 2"
    )
    (plain, _), (seconds, peak) = (
        bench.watched(*each) for each in (("plain", "tenfold"), ("300", "tenfold", partitioned))
    )
    yield Ratio("300 partitions / plain, at ten times the text", seconds, plain, "s", "at most 1.4")
    peak = max(peak, bench.watched("300, once", "jsonl", partitioned)[1])
    yield Ratio("300 partitions: peak memory of both / 1 GB", peak, 1000, "MB", "at most 1")


def tokens(bench: Bench) -> Iterator[Ratio]:
    """The corpus's own tokens, in one of Megatron's files and in a flat one."""
    pretokenized = ("--pretokenized", "--tokenizer=openai-community/gpt2")
    flat = (*pretokenized, "--token-dtype=uint16")
    built, corpus = bench.work / "built", bench.work / "corpus"
    if not (corpus / "tenfold-megatron").exists():
        bench.build("jsonl", "--overwrite", out=built)
        for name in ("nanogpt", "megatron"):
            export = ("export", built, "--format", name, "--overwrite", "--out", corpus / name / "all")
            run(bench.python().with_name("shardmill"), *export)
    contenders = {
        "text": bench.ours("jsonl"),
        "Megatron's files": bench.ours("megatron", *pretokenized),
        "a flat file": bench.ours("nanogpt", *flat),
    }
    took = bench.journal.in_turn(contenders, bench.rounds)
    for name in list(contenders)[1:]:
        yield Ratio(f"From {name} / from text", took[name], took["text"], "s", "at most 0.7")
    peaks = (bench.watched(name, name, *pretokenized)[1] for name in ("tenfold-megatron", "megatron"))
    yield Ratio("From tokens, peak memory: ten times as many / once", *peaks, "MB", "at most 1.25")


def scale(bench: Bench) -> Iterator[Ratio]:
    """One round, since these take minutes."""
    bench.build("quarter")
    done = {
        name: bench.watched(name, name) for name in ("jsonl", "tenfold", "one-gzip", "tenfold-gzip", "words")
    }
    # A lone worker meets every word in one copy too, so only the amount of text differs.
    for name in ("jsonl", "tenfold"):
        done[f"{name}, alone"] = bench.watched(f"{name}, alone", name, "--workers=1")
    peaks = {name: peak for name, (_, peak) in done.items()}
    yield Ratio("Build: ten times the text / once", done["tenfold"][0], done["jsonl"][0], "s", "at most 11")
    yield Ratio("Peak memory: the largest below / 1 GB", max(peaks.values()), 1000, "MB", "at most 1")
    for what, more, less in (
        ("ten times the text / once", "tenfold", "jsonl"),
        ("the same with one worker", "tenfold, alone", "jsonl, alone"),
        ("the same in one gzip file", "tenfold-gzip", "one-gzip"),
    ):
        yield Ratio(f"Peak memory: {what}", peaks[more], peaks[less], "MB", "at most 1.25")
    yield Ratio("Peak memory: 30 million distinct words / the corpus", peaks["words"], peaks["jsonl"], "MB")
