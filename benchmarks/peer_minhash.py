"""`peer_minhash.py CORPUS OUT`: datatrove's four MinHash stages.

It prints the ids of the documents that they remove: their numbers in the corpus, as in shardmill.
"""

import itertools
import json
import os
import sys
from pathlib import Path

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter


def main(corpus: Path, out: Path) -> None:
    cores, config = len(os.sched_getaffinity(0)), minhash.MinhashConfig()
    signatures, pairs, clusters, removed = (
        f"{out}/{name}" for name in ("signed", "pairs", "clusters", "removed")
    )
    removing = minhash.MinhashDedupFilter(clusters, exclusion_writer=JsonlWriter(removed, compression=None))
    stages = [
        ([JsonlReader(str(corpus)), minhash.MinhashDedupSignature(signatures, config)], cores),
        ([minhash.MinhashDedupBuckets(signatures, pairs, config=config)], config.num_buckets),
        ([minhash.MinhashDedupCluster(pairs, clusters, config)], 1),
        ([JsonlReader(str(corpus)), removing], cores),
    ]
    for number, (pipeline, tasks) in enumerate(stages):
        LocalPipelineExecutor(pipeline, tasks, min(cores, tasks), logging_dir=f"{out}/logs/{number}").run()

    files = sorted(corpus.iterdir())
    counts = itertools.accumulate((file.read_bytes().count(b"\n") for file in files), initial=0)
    first_ids = dict(zip((file.name for file in files), counts, strict=False))
    lines = (line for file in Path(removed).glob("*.jsonl") for line in file.read_bytes().splitlines())
    places = (json.loads(line)["id"].rpartition("/") for line in lines)
    print(json.dumps([first_ids[name] + int(record) for name, _, record in places]))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
