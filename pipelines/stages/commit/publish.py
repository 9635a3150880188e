"""Put the dataset in place, the manifest last.

Beam may run any of these twice, even after a twin has finished and removed the draft.
A build that only compares puts nothing in place: it succeeds if the dataset that is there has its rows.
"""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.output.finished import FinishedWork
from shardmill.pipelines.output.folder import OVERWRITE_REMEDY, Move
from shardmill.pipelines.stages.commit.describe import describe
from shardmill.pipelines.stages.write.shards import Built
from shardmill.schemas.errors import BuildError
from shardmill.schemas.io.urls import is_object_url
from shardmill.schemas.manifest import MANIFEST_FILE, Manifest

FILES_PER_COPIER = 32


@dataclass(frozen=True)
class Draft:
    copies: list[Move]
    """What is still to be put in place, before the manifest."""
    finished: FinishedWork
    spent_cache_keys: list[str]
    fingerprint: str


def begin_commit(context: BuildContext, built: Built) -> Draft:
    plan, written = built
    output, workspace, copies = context.output, context.workspace, []
    draft = Draft([], plan.finished, plan.corpus.spent_cache_keys, plan.fingerprint(context))
    if context.only_compares:
        try:
            describe(context, plan, written)  # What would stop a new build stops this one.
        except (BuildError, FileNotFoundError):
            if workspace.has_ticket():  # Or else a twin has finished, and removed the draft.
                raise
        return draft
    with _unless_published(context):
        if not output.is_published():
            workspace.require_ticket()
            manifest = describe(context, plan, written)
            moves = output.complete_draft(manifest, context.origin, plan.finished)
            output.make_room(manifest, moves)
            if is_object_url(output.location):
                copies = moves
            else:
                output.put_in_place([*moves, Move(workspace.draft, MANIFEST_FILE)])
    return replace(draft, copies=copies)


def list_copies(context: BuildContext, draft: Draft) -> list[list[Move]]:
    return [draft.copies[at : at + FILES_PER_COPIER] for at in range(0, len(draft.copies), FILES_PER_COPIER)]


def copy_files(context: BuildContext, moves: list[Move]) -> int:
    with _unless_published(context):
        context.output.put_in_place(moves)
    return len(moves)


def count_copies(context: BuildContext, draft: Draft, copied: Iterable[int]) -> Draft:
    if sum(copied) != len(draft.copies):
        raise AssertionError("the runner lost or repeated a task's result")
    return replace(draft, copies=[])


def commit(context: BuildContext, draft: Draft) -> Manifest:
    manifest = _compare(context, draft) if context.only_compares else _publish(context)
    context.cache.remove(draft.spent_cache_keys)
    _clean_up(context, draft)
    return manifest


def _compare(context: BuildContext, draft: Draft) -> Manifest:
    output = context.output
    if not (existing := output.manifest()):
        raise BuildError(f"the dataset in {output.location} was removed during the build; build again")
    if existing.fingerprint != draft.fingerprint:
        _clean_up(context, draft)  # The tokens in the cache stay, for --overwrite.
        raise BuildError(
            f"{output.location} already holds a dataset, and building it again gave other rows: the "
            f"fingerprint is {draft.fingerprint}, not {existing.fingerprint}. It was left as it is; "
            f"{OVERWRITE_REMEDY}"
        )
    return existing


def _publish(context: BuildContext) -> Manifest:
    output = context.output
    if not output.is_published():
        with _unless_published(context):
            context.workspace.require_ticket()
            output.put_in_place([Move(context.workspace.draft, MANIFEST_FILE)])
    manifest, info = output.manifest(), output.build_info()
    if not manifest or info.get("build_id") != context.workspace.build_id:
        raise BuildError(f"the job has ended, but a newer build has taken {output.location} over")
    return manifest


def _clean_up(context: BuildContext, draft: Draft) -> None:
    context.workspace.remove_single_use_tokens()
    if context.workspace.has_ticket():  # Or else a newer build of the same plan may be using it.
        draft.finished.discard()
    context.cache.tidy()
    context.output.clean_up()


@contextlib.contextmanager
def _unless_published(context: BuildContext) -> Iterator[None]:
    """A failure is none if a twin has finished meanwhile."""
    try:
        yield
    except (BuildError, FileNotFoundError):
        if not context.output.is_published():
            context.workspace.require_ticket()
            raise
