"""Folders in which a log says which files and rows are live: tables, and the output of some Spark jobs."""

import json
import os
import re
from urllib.parse import unquote

from shardmill.pipelines.sources.folders.tree import Tree
from shardmill.schemas.errors import SourceError

# A path that gives each kind of table away, from the table's folder.
_TABLES = {
    "a Delta Lake table": r"_delta_log(/|$)",
    "an Apache Hudi table": r"\.hoodie(/|$|_partition_metadata)",
    "an Apache Iceberg table": r"metadata/(v\d+|\d+-[0-9a-f-]+)(\.gz)?\.metadata\.json",
    "an Apache Paimon table": r"snapshot/snapshot-\d+$",
    "a Lance table": r"_versions/\d+\.manifest$",
    "a Hive transactional table": r"(delete_)?delta_\d{7,}_\d{7,}(_\w+)?(/|$)",
    "a DuckLake table": r"ducklake-[0-9a-f-]{36}(-delete)?\.parquet$",
}
_ANY_SIGN = re.compile("|".join(_TABLES.values()))
_SIGN_BELOW = re.compile(f"(?:^|/)({_ANY_SIGN.pattern})")
_LOG_FOLDERS = ("metadata", "snapshot", "_versions")
_TRANSACTION = re.compile(r"_(started|committed)_(\d+)")


def table_at(path: str) -> str | None:
    """The kind of table whose log or data file this is."""
    if not (found := _SIGN_BELOW.search(path)):
        return None
    return next(kind for kind, sign in _TABLES.items() if re.match(sign, found[1]))


def table_in(tree: Tree, folder: str, names: list[str]) -> str | None:
    """The kind of table that the folder is. `names` are its entries."""
    logs = (name for name in _LOG_FOLDERS if name in names and tree.is_folder(os.path.join(folder, name)))
    below = [f"{log}/{name}" for log in logs for name in tree.names(os.path.join(folder, log))]
    return next(map(table_at, filter(_ANY_SIGN.match, [*names, *below])), None)


def table_above(tree: Tree, folder: str) -> str | None:
    """The kind of table whose `data` or `lang=en` the folder is. It holds dead files as the table does."""
    parent, name = os.path.split(tree.resolve(folder))
    return table_around(tree, parent) if "=" in name or name == "data" else None


def table_around(tree: Tree, folder: str) -> str | None:
    """The kind of table that the folder is, or is part of, told without listing its files."""
    logs = [name for name in ("_delta_log", *_LOG_FOLDERS) if tree.is_folder(os.path.join(folder, name))]
    return table_in(tree, folder, logs) or table_above(tree, folder)


def table_note(subject: str, kind: str) -> str:
    return f"{subject} {kind}. Its files are read as they are given, with any deleted or replaced rows"


def table_refusal(subject: str, kind: str) -> SourceError:
    return SourceError(
        f"{subject} {kind}, whose files also hold deleted and replaced rows. Export the live rows with the "
        "table's own tools, as Parquet in a new folder. If rows were only ever appended, and never "
        "compacted, name the data files with a glob instead"
    )


def uncommitted(tree: Tree, folder: str, names: list[str]) -> set[str]:
    """The files among `names` that Databricks' `_started_` and `_committed_` files rule out."""
    marks = [mark for name in names if name[0] == "_" and (mark := _TRANSACTION.fullmatch(name))]
    committed = {mark[2] for mark in marks if mark[1] == "committed"}
    dead = set()
    for number in {mark[2] for mark in marks}:
        written = {name for name in names if f"-tid-{number}-" in name}
        if number not in committed:
            dead |= written
            continue
        location = os.path.join(folder, f"_committed_{number}")
        try:
            commit = json.loads(tree.read(location) or "{}")
            dead |= set(commit.get("removed", [])) | (written - set(commit.get("added", written)))
        except (ValueError, TypeError, AttributeError) as error:
            raise _damaged_log(location, error) from None
    return dead & set(names)


def streamed_files(tree: Tree, folder: str) -> set[str]:
    """The names of the files that Spark's streaming has committed to `folder`, by its `_spark_metadata`."""
    log, live = os.path.join(folder, "_spark_metadata"), set()
    for name in filter(re.compile(r"\d+(\.compact)?").fullmatch, tree.names(log)):
        try:
            _version, *entries = tree.read(f"{log}/{name}").splitlines()
            live |= {unquote(json.loads(entry)["path"]).rpartition("/")[2] for entry in entries}
        except (ValueError, TypeError, LookupError) as error:
            raise _damaged_log(f"{log}/{name}", error) from None
    return live


def _damaged_log(location: str, error: Exception) -> SourceError:
    return SourceError(
        f"{location} says which of Spark's files are live, and is damaged ({error!r:.200}); copy it again"
    )
