"""Commit: check the counts, put the files in place, and write the manifest.

On a disk that is one quick step of renames. An object store has to copy, so the workers share that.
"""

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.stage import Round
from shardmill.pipelines.stages.commit.publish import (
    begin_commit,
    commit,
    copy_files,
    count_copies,
    list_copies,
)
from shardmill.schemas.io.urls import is_object_url


def _rounds_of_copies(context: BuildContext) -> int:
    return 1 if is_object_url(context.output.location) else 0


ACTIONS = (begin_commit, Round(list_copies, copy_files, count_copies, repeats=_rounds_of_copies), commit)
