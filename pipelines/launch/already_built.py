"""Whether the dataset in the output folder is the one that this command builds.

Before the job that is sometimes certain, either way. Otherwise the job builds the dataset again, and compares
it with that one in place of publishing it.
"""

from dataclasses import replace

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.output.folder import OVERWRITE_REMEDY
from shardmill.pipelines.parts.cache import CACHE_VERSION
from shardmill.pipelines.runtime.events import Note, emit
from shardmill.pipelines.sources.base import Listing
from shardmill.pipelines.stages.spool import Runs
from shardmill.pipelines.stages.tokenize.encode import cache_key
from shardmill.schemas.config import DataConfig
from shardmill.schemas.errors import BuildError
from shardmill.schemas.hashing import fingerprint_of
from shardmill.schemas.manifest import Manifest


def inputs_fingerprint(context: BuildContext, stamp: str) -> str:
    """Kept in build.json. `stamp` is the listing's."""
    return fingerprint_of(
        [
            CACHE_VERSION,
            context.settings.model_dump(),
            context.tokenizer.identity.fingerprint,
            context.kind.fingerprint,
            context.steps.fingerprints,
            [(each.name, each.fingerprint) for each in context.dedup_against],
            context.has_single_use_tokens,
            context.source_fingerprint,
            stamp,
        ]
    )


def refuse_if_different(existing: Manifest, context: BuildContext) -> None:
    """Raise if the manifest alone shows that the dataset is another one, or that it is not whole."""
    output = context.output
    changed = [
        f"--{DataConfig.flag(name)}"
        for name, value in existing.settings
        if value != getattr(context.settings, name)
    ]
    then_and_now = {
        f"with other settings ({', '.join(changed)})": (existing.settings, context.settings),
        "with another tokenizer": (existing.tokenizer.fingerprint, context.tokenizer.identity.fingerprint),
        "from other files, or read in another way": (
            (existing.source.kind, existing.source.fingerprint),
            (context.source_kind, context.source_fingerprint),
        ),
        "with other cleaning steps": (
            [(each.step, each.value) for each in existing.recipe],
            [(each.step, each.value) for each in context.recipe],
        ),
    }
    for how, (then, now) in then_and_now.items():
        if then != now:
            raise BuildError(f"{output.location} already holds a dataset, built {how}; {OVERWRITE_REMEDY}")
    if flaw := output.first_flaw(existing.files(), output.location):
        raise BuildError(f"{flaw}; copy it again, or pass --overwrite to build it again")


def reason_to_compare(context: BuildContext, stamp: str, unstamped: str | None = None) -> str | None:
    """None if the dataset is certainly this command's. `stamp` and `unstamped` are the listing's."""
    info = context.output.build_info()
    if context.has_single_use_tokens:
        return "your own code may give other results this time"
    if unstamped:
        return f"{unstamped} may have changed"
    if info.get("inputs_fingerprint") != inputs_fingerprint(context, stamp):
        return "its inputs may have changed, or the way in which shardmill reads them"
    # Whoever asks for the reference gets no other engine's ids.
    if (engine := info["engine"]["name"]) not in ("tokenizers", context.tokenizer.engine.name):
        return f"{engine} tokenized it"
    return None


def with_existing(context: BuildContext, existing: Manifest | None) -> BuildContext:
    """`existing` is the dataset in the output folder. Raises if it is plainly another, and in the way."""
    if not existing:
        return context
    if not context.output.overwrite:
        refuse_if_different(existing, context)
    return replace(context, earlier_build=str(context.output.build_info().get("build_id")))


def is_built(context: BuildContext, listing: Listing) -> bool:
    """Whether there is certainly nothing to do."""
    if not context.only_compares:
        return False
    if reason := reason_to_compare(context, listing.stamp, listing.unstamped):
        emit(Note(f"{context.output.location} holds a dataset, but {reason}. Building it again, to compare."))
        return False
    if context.remove_cache:
        context.cache.remove(filter(None, (cache_key(context, task) for task in listing.tasks)))
    return True


def unless_built(context: BuildContext, runs: Runs) -> list[Runs]:
    """Of a PCollection, only the job can tell. Nothing, if the output folder holds these very elements."""
    if context.settings.on_error == "fail":
        runs.lost.refuse_many(runs.lost.count / max(1, runs.elements))
    if context.only_compares and not reason_to_compare(context, runs.stamp):
        return []
    context.workspace.require_ticket()
    info = context.workspace.read_build_info()
    context.workspace.write_build_info(info | {"inputs_fingerprint": inputs_fingerprint(context, runs.stamp)})
    return [runs]
