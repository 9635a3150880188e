"""The Beam options that follow `--`."""

from typing import Any

from apache_beam.options.pipeline_options import PipelineOptions

from shardmill.schemas.errors import ConfigError


def parse_beam_options(flags: list[str]) -> dict[str, Any]:
    """Those that differ from Beam's defaults. A runner's own are known once its module is imported."""
    if not flags:
        return {}
    for before, word in zip(["", *flags], flags, strict=False):
        if not word.startswith("-") and (not before.startswith("-") or "=" in before):
            raise ConfigError("only Beam's options may follow `--`; put files and other words before it")
    try:
        known = PipelineOptions(flags).get_all_options()
        unknown = PipelineOptions(flags).get_all_options(retain_unknown_options=True).keys() - known.keys()
    except (SystemExit, Exception) as error:  # argparse has printed its own complaint before it exits.
        raise ConfigError("Beam does not take the options after `--`") from error
    if unknown:
        raise ConfigError(f"Beam has no option --{min(unknown)}; only Beam's options may follow `--`")
    if known["runner"]:
        raise ConfigError("put --runner before `--`")
    if known["streaming"]:
        raise ConfigError("a build is a batch job; leave out --streaming")
    return dict(PipelineOptions(flags).get_all_options(drop_default=True))
