"""The errors that a user can mend. Each message names the place, the values and the remedy."""

from collections.abc import Mapping

from pydantic import ValidationError


class ShardmillError(Exception):
    """Base of every error that shardmill raises on purpose."""


class ConfigError(ShardmillError, ValueError):
    """A setting is missing, misspelt or impossible."""


class SourceError(ShardmillError):
    """The corpus cannot be found or read."""


class TokenizerError(ShardmillError):
    """The tokenizer cannot be loaded, or cannot be trusted to give the reference's ids."""


class BuildError(ShardmillError):
    """The job cannot start or finish: the output folder is taken, or a worker died."""


class JobLeftRunningError(BuildError):
    """The launcher has stopped watching a job that goes on without it."""


class DatasetError(ShardmillError):
    """A built dataset is absent, damaged or too new to read."""


class MissingSplitError(DatasetError):
    """A dataset does not have the split that is asked for."""


class UploadError(ShardmillError):
    """The Hub cannot take a dataset, or its repository holds other files."""


class StateError(ShardmillError, ValueError):
    """A loader's state is damaged, too new, or of other data."""


def explain(error: ValidationError, names: Mapping[str, str] | None = None) -> str:
    """pydantic's findings as one short line each. `names` respells fields, as flags for instance."""
    lines = []
    for finding in error.errors()[:5]:
        field = ".".join(map(str, finding["loc"]))
        message = finding["msg"].removeprefix("Value error, ")
        if field and finding["type"] != "missing":
            message = f"{message} (got {finding['input']!r:.80})"
        lines.append(f"{(names or {}).get(field, field)}: {message}" if field else message)
    return "\n".join(lines)
