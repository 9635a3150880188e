"""From a configuration to its source."""

from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points

from shardmill.pipelines.sources.base import Listing, TextSource
from shardmill.pipelines.sources.built import BuiltDataset, BuiltDatasets
from shardmill.pipelines.sources.files import FileSource
from shardmill.pipelines.sources.options import options_of
from shardmill.pipelines.sources.paths import LocalLineTextSource, demo_source
from shardmill.pipelines.sources.plugin import plugin_listing
from shardmill.pipelines.sources.remote.fetching import Fetching
from shardmill.schemas.config import DataConfig
from shardmill.schemas.errors import ConfigError

ENTRY_POINT_GROUP = "shardmill.sources"

SourceFactory = Callable[[DataConfig], TextSource]


def _local(config: DataConfig) -> TextSource:
    if not config.data_files:
        raise ConfigError(
            "there is nothing to read; give a preset, a Hub dataset, files (data_files) or `demo`"
        )
    if config.revision:
        raise ConfigError("--revision is for Hub datasets; leave it out for files")
    built = [BuiltDataset.at(given, Fetching.of(config)) for given in config.data_files]
    if datasets := list(filter(None, built)):
        if len(datasets) < len(built):
            raise ConfigError(
                f"{datasets[0].location} is a dataset that shardmill built, and can be merged only with "
                "other such datasets; build the files by themselves first"
            )
        return BuiltDatasets(datasets, config.dataset_split)
    return LocalLineTextSource(
        config.data_files,
        config.text_column,
        split=config.dataset_split,
        dataset_config=config.dataset_config,
        **options_of(config),
    )


def _hub(config: DataConfig) -> TextSource:
    from shardmill.pipelines.sources.hub.source import HFStreamTextSource

    if not config.dataset_name:
        raise ConfigError("the source hf needs a dataset_name, such as allenai/c4")
    return HFStreamTextSource(
        config.dataset_name,
        config.dataset_config,
        config.dataset_split,
        config.text_column,
        revision=config.revision,
        **options_of(config),
    )


def _demo(config: DataConfig) -> TextSource:
    if config.data_files or config.dataset_name:
        raise ConfigError(
            "the source demo would ignore data_files and dataset_name; remove them, or data_source"
        )
    return demo_source()


def _on_first_use(entry: EntryPoint) -> SourceFactory:
    """A broken plug-in then harms only the builds that name it."""
    return lambda config: entry.load()(config)


SOURCE_REGISTRY: dict[str, SourceFactory] = {
    **{entry.name: _on_first_use(entry) for entry in entry_points(group=ENTRY_POINT_GROUP)},
    "local": _local,
    "hf": _hub,
    "demo": _demo,
}


def source_kind(config: DataConfig) -> str:
    if config.data_source is None and config.dataset_name and config.data_files:
        raise ConfigError("both dataset_name and data_files are set; remove one, or choose with data_source")
    return config.data_source or ("hf" if config.dataset_name else "local")


def build_text_source(config: DataConfig) -> TextSource:
    """The corpus that `config` names."""
    kind = source_kind(config)
    if kind not in SOURCE_REGISTRY:
        raise ConfigError(
            f"there is no data_source {kind!r}; there are {', '.join(SOURCE_REGISTRY)}. "
            "A plug-in has to be installed beside shardmill"
        )
    source = SOURCE_REGISTRY[kind](config)
    if (config.include or config.exclude) and (kind == "demo" or not isinstance(source, FileSource)):
        raise ConfigError(f"--include and --exclude do not apply to the source {kind}; leave them out")
    return source


def source_fingerprint_from_config(config: DataConfig) -> str:
    """What a build of `config` would store as the source's fingerprint."""
    return build_text_source(config).source_fingerprint()


def listing_of(source: TextSource, config: DataConfig) -> Listing:
    if not isinstance(source, FileSource):
        return plugin_listing(source, source_kind(config))
    files = source.listing(only_start=bool(config.max_samples or config.max_tokens))
    if type(source).iter_texts is FileSource.iter_texts:
        return files
    # A subclass may filter the texts.
    return plugin_listing(source, source_kind(config), files)
