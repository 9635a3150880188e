"""The errors that a user can mend. Each message names the place, the values and the remedy."""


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


class UploadError(ShardmillError):
    """The Hub cannot take a dataset, or its repository holds other files."""


class StateError(ShardmillError, ValueError):
    """A loader's state is damaged, too new, or of other data."""
