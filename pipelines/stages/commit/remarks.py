"""What the summary says of a build, besides its counts."""

from collections.abc import Iterator
from typing import Any

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.parts.corpus import Corpus
from shardmill.pipelines.tokenizer.special_tokens import special_token_remarks
from shardmill.schemas.quantities import first_few, plural


def remarks_on(context: BuildContext, corpus: Corpus, info: dict[str, Any]) -> Iterator[str]:
    records = corpus.stats.records
    if empty := [name for name, count in records.items() if not count]:
        yield f"no record was read from {plural(len(empty), 'file')}: {first_few(empty)}"
    if corpus.stats.lost.count:
        yield f"some records lack a column, as in {corpus.stats.lost.first.splitlines()[0]}"
    if unread := [name for name, files_before in info["corpora"] if files_before >= len(records)]:
        yield (
            f"the limit was reached before anything was read of {first_few(unread)}; to take a share of each "
            "corpus instead, use --fraction"
        )
    for each in context.recipe:
        if each.step == "where" and (flag := f"--where {each.value!r}") not in corpus.stats.steps.dropped:
            yield f"{flag} dropped no record"
    if unused := corpus.stats.steps.unused - set(map(str.lower, context.steps.expression_columns)):
        yield f"taken for metadata, and not used: {', '.join(sorted(unused))}"
    yield from sorted(corpus.stats.remarks)
    yield from context.tokenizer.remarks
    yield from special_token_remarks(corpus.stats.special_tokens, context.tokenizer, context.settings)


def warnings_on(corpus: Corpus) -> list[str]:
    steps = corpus.stats.steps
    return [
        f"{step} failed on {plural(count, 'record')}, as in: {steps.causes[step]}"
        for step, count in steps.errors.items()
    ]
