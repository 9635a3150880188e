"""What the launcher asks of a runner."""

import abc

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.launch.prepare import OpenCorpus, tokenizer_request
from shardmill.pipelines.runtime.pool import run_in_subprocess
from shardmill.pipelines.sources.base import TextSource
from shardmill.pipelines.tokenizer import FrozenTokenizer, obtain_tokenizer
from shardmill.schemas.config import DataConfig


class Runner(abc.ABC):
    """Making one checks its options. The methods are called in this order. Defaults suit a cluster."""

    submits = True
    """False if it only checks and packages jobs."""

    def __init__(self, config: DataConfig) -> None:
        self._config = config

    def check_source(self, source: TextSource) -> None:  # noqa: B027
        """Raise if the workers cannot read it."""

    def start(self, draft: str, corpus: OpenCorpus, will_build: bool) -> FrozenTokenizer:
        """Freeze the tokenizer into the folder `draft`, and get ready meanwhile."""
        return run_in_subprocess(obtain_tokenizer, tokenizer_request(self._config, corpus), draft)

    def choose_workers(
        self, context: BuildContext, folder: str | None = None
    ) -> tuple[int | None, dict[str, str] | None]:
        """How many there are, and the versions of their engines, if that is known.

        Raises if they would not give AutoTokenizer's ids. `folder` has the frozen tokenizer. By default the
        draft does.
        """
        return None, None

    def announce(self, context: BuildContext, corpus: OpenCorpus) -> None:  # noqa: B027
        """For a dry run, say what the job would ask of its cluster."""

    @abc.abstractmethod
    def run(self, context: BuildContext, corpus: OpenCorpus) -> None: ...

    def close(self) -> None:  # noqa: B027
        """Afterwards, nothing on this machine writes to the output folder."""
