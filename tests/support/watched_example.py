"""Run an example unchanged, and note which process maps which file and which rows each rank receives.

watched_example.py LOG_FOLDER EXAMPLE [ARGUMENTS]
"""

import os
import runpy
import sys

from shardmill.loader import loader, reader

_, folder, *sys.argv = sys.argv


def note(kind, text):
    with open(f"{folder}/{kind}-{os.getpid()}.log", "a") as file:
        print(text, file=file)


class WatchedShard(reader.Shard):
    def __init__(self, folder, file, schema):
        note("files", file.path)
        super().__init__(folder, file, schema)


def watched_widen(rows, *args, widen=loader.widen):
    for row in rows.input_ids:
        note("rows", row.tobytes().hex())
    return widen(rows, *args)


reader.Shard, loader.widen = WatchedShard, watched_widen
runpy.run_path(sys.argv[0], run_name="__main__")
