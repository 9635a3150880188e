"""The steps of --where, --template and --fraction, and the names of --partition-by."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import xxhash

from shardmill.pipelines.curation.expressions import Compiled, compile_condition, compile_template
from shardmill.pipelines.curation.partition_names import PartitionNames, flaw_of
from shardmill.pipelines.curation.values import TEXT_REMEDY, UnlikeValuesError
from shardmill.schemas.hashing import derive_key
from shardmill.schemas.records import TOKENS_COLUMN, Fields, RecordStatus, Skip, text_of

# Validation is chosen by the hash without a seed, so the two choices are independent.
_FRACTION_SEED = int(derive_key("fraction"))
_WHERE_REMEDY = "To keep such records, say so in the expression, as in: score is undefined or score > 3"
_PARTITION_REMEDY = (
    "To keep such records, give that column a default, after any | float or | int: | default('other'), or "
    "| default(0)"
)
_TEMPLATE_REMEDY = "To keep such records, give the column a default, as in: {{ title | default('') }}"


def _render(compiled: Compiled, fields: Fields, failed: RecordStatus) -> str | Skip:
    try:
        return compiled.render(fields)
    except MemoryError:
        raise
    except UnlikeValuesError as error:
        return Skip(failed, str(error))
    except Exception as error:
        remedy = f". {TEXT_REMEDY}" if isinstance(error, TypeError) and "str" in str(error) else ""
        return Skip(failed, f"{type(error).__name__}: {error!s:.300}{remedy}")


def compile_all(where: Sequence[str], template: str | None, partition_by: str | None) -> list[Compiled]:
    templates = {"--template": template, "--partition-by": partition_by}
    compiled = [compile_template(source, flag) for flag, source in templates.items() if source]
    return [*map(compile_condition, where), *compiled]


@dataclass(frozen=True)
class Where:
    expression: str

    @property
    def columns(self) -> Sequence[str]:
        return list(compile_condition(self.expression).variables)

    @property
    def fingerprint(self) -> str:
        return f"--where {self.expression!r}"

    def __call__(self, fields: Fields) -> Fields | Skip:
        result = _render(compile_condition(self.expression), fields, RecordStatus.WHERE_ERROR)
        if not isinstance(result, Skip):
            return fields if result else Skip(RecordStatus.WHERE, step=self.fingerprint)
        if result.is_error:
            return Skip(result.status, f"{self.fingerprint}: {result.cause}", self.fingerprint)
        return Skip(RecordStatus.WHERE, result.cause, self.fingerprint, result.columns_found, _WHERE_REMEDY)


@dataclass(frozen=True)
class Template:
    """In place of `TakeText`."""

    source: str

    @property
    def columns(self) -> Sequence[str]:
        """One that every document needs comes first, since readers find a table's header by the first."""
        compiled = compile_template(self.source)
        return sorted(compiled.variables, key=compiled.optional.__contains__)

    @property
    def fingerprint(self) -> str:
        return f"--template {self.source!r}"

    def __call__(self, fields: Fields) -> Fields | Skip:
        text = _render(compile_template(self.source), fields, RecordStatus.NOT_TEXT)
        if isinstance(text := text_of({"text": text}, "text"), str):
            return {"text": text}
        return Skip(
            text.status, f"--template: {text.cause}", "--template", text.columns_found, _TEMPLATE_REMEDY
        )


@dataclass(frozen=True)
class Fraction:
    """It follows the step that leaves the field `text`."""

    share: float
    columns = ()

    @property
    def fingerprint(self) -> str:
        return f"--fraction {self.share}"

    def __call__(self, fields: Fields) -> Fields | Skip:
        text = fields["text"]
        data = text if isinstance(text, bytes) else str(text).encode("utf-8", "surrogatepass")
        if not data or xxhash.xxh3_64_intdigest(data, _FRACTION_SEED) < self.share * 2**64:
            return fields
        return Skip(RecordStatus.FRACTION, step=self.fingerprint)


@dataclass(frozen=True)
class PartitionBy:
    """A document is named once it is encoded. Until then it keeps its *labels*, the columns that name it."""

    source: str
    markers: int
    """The tokens that each document gains, which `_tokens` counts."""

    @property
    def _compiled(self) -> Compiled:
        return compile_template(self.source, "--partition-by")

    @functools.cached_property
    def columns(self) -> Sequence[str]:
        return [column for column in self._compiled.variables if column != TOKENS_COLUMN]

    @functools.cached_property
    def needs_tokens(self) -> bool:
        return TOKENS_COLUMN in self._compiled.variables

    @property
    def fingerprint(self) -> str:
        return f"--partition-by {self.source!r} {self.markers if self.needs_tokens else ''}"

    def name_of(self, labels: Fields, tokens: int, met: PartitionNames | None = None) -> str | Skip:
        """`tokens` are those of the encoder. The name is added to those `met`."""
        fields = labels | {TOKENS_COLUMN: tokens + self.markers} if self.needs_tokens else labels
        render = _remembered if all(map(_is_plain, fields.values())) else _name_from
        if isinstance(name := render(self.source, **fields), Skip):
            cause = name.cause if name.is_error else f"{name.cause}.\n{_PARTITION_REMEDY}"
        else:
            name = name.strip()
            if met:
                met.add(name)
            if not (flaw := flaw_of(name)):
                return name
            cause = f"the name {name!r:.100} {flaw}"
        return Skip(RecordStatus.BAD_PARTITION, f"--partition-by: {cause}", "--partition-by")

    def is_decided_by(self, from_path: Fields) -> bool:
        """Whether all the documents of a file with these columns have one name."""
        return not self.needs_tokens and from_path.keys() >= set(self.columns)


def _name_from(source: str, /, **fields: object) -> str | Skip:
    return _render(compile_template(source, "--partition-by"), fields, RecordStatus.BAD_PARTITION)


# Jinja takes a fifth as long as tokenizing a document does, and labels have few values.
_remembered = functools.lru_cache(maxsize=2**15, typed=True)(_name_from)


def _is_plain(value: object) -> bool:
    """Whether it is small, and is printed as every value that equals it is. -0.0 is not."""
    return len(value) <= 200 if isinstance(value, str) else value is None or isinstance(value, int | Skip)
