"""Run the job on this machine: start its worker processes, and choose their environment."""

import importlib
import threading
from multiprocessing.pool import ThreadPool

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.launch.prepare import OpenCorpus, tokenizer_request
from shardmill.pipelines.runners.base import Runner
from shardmill.pipelines.runners.engines import choose_engines, worker_python
from shardmill.pipelines.runners.head_start import HeadStart
from shardmill.pipelines.runtime.code_version import code_fingerprint, require_same_code
from shardmill.pipelines.runtime.pool import Pool, available_cores
from shardmill.pipelines.sources.files import FileSource
from shardmill.pipelines.stages.tokenize.encode import preload
from shardmill.pipelines.stages.tokenize.waves import first_wave
from shardmill.pipelines.tokenizer import FrozenTokenizer, TokenizerRequest, obtain_tokenizer, warm_up
from shardmill.schemas.config import DataConfig

_BYTES_PER_EARLY_WORKER = 2**23
_BYTES_PER_THREADED_TASK = 2**22
# One thread reads and parses a file, and it cannot keep more than these busy.
_MOST_THREADS = 4
_IN_POOL = "shardmill.pipelines.runners.in_pool"


class OnThisMachine(Runner):
    def __init__(self, config: DataConfig) -> None:
        super().__init__(config)
        self._size = config.workers or available_cores()
        self._python = worker_python(config)
        self._pool = Pool(self._size, self._python)
        self._beam: threading.Thread | None = None

    def start(self, draft: str, corpus: OpenCorpus, will_build: bool) -> FrozenTokenizer:
        self._pool.threads = _threads_per_task(corpus, self._size)
        # A small corpus leaves some workers unstarted.
        early = (
            min(self._size, 1 + (corpus.listing.size or 0) // _BYTES_PER_EARLY_WORKER) if will_build else 0
        )
        request = tokenizer_request(self._config, corpus)
        # Importing Beam takes seconds. Meanwhile the workers tokenize a large corpus, or else get ready.
        if early > 1 and not self._config.beam_options:
            return self._freeze(request, draft, early)
        with ThreadPool(1) as thread:
            freezing = thread.apply_async(self._freeze, (request, draft, early))
            importlib.import_module(_IN_POOL).check_options(self._config.beam_options)
            return freezing.get()

    def _freeze(self, request: TokenizerRequest, draft: str, early: int) -> FrozenTokenizer:
        pool, python = self._pool, self._python
        if python:
            pool.submit(require_same_code, code_fingerprint()).result()
        with Pool(1) as apart:
            # Another environment has no transformers to freeze with.
            freezing = (apart if python else pool).submit(obtain_tokenizer, request, draft)
            for _ in range(early - 1):
                pool.submit(preload)
            tokenizer = freezing.result()
        for _ in range(early):
            pool.submit(warm_up, tokenizer, draft)
        return tokenizer

    def choose_workers(self, context: BuildContext, folder: str | None = None) -> tuple[int, dict[str, str]]:
        workers = choose_engines(
            self._config, context.tokenizer, folder or context.workspace.draft, self._python
        )
        if workers.python != self._python:
            self._pool.close()
            threads, self._pool = self._pool.threads, Pool(self._size, workers.python)
            self._pool.threads = threads
        return self._size, workers.versions

    def run(self, context: BuildContext, corpus: OpenCorpus) -> None:
        """Beam runs in another thread, so that Ctrl-C reaches this one. Closing the pool then ends it."""
        wave = first_wave(context, corpus.listing.tasks, self._size)
        head_start = HeadStart(self._pool, context, wave)
        from shardmill.pipelines.runners.in_pool import make_pipeline, original_error

        pipeline = make_pipeline(context, corpus, wave, head_start, self._config.beam_options)
        errors = []

        def run_pipeline() -> None:
            try:
                pipeline.run().wait_until_finish()
            except BaseException as error:
                errors.append(self._pool.failure or original_error(error))

        self._beam = threading.Thread(target=run_pipeline, daemon=True)
        self._beam.start()
        self._beam.join()
        if errors:
            raise errors[0]

    def close(self) -> None:
        self._pool.close()
        if self._beam:
            self._beam.join()  # So that a commit is never cut off.


def _threads_per_task(corpus: OpenCorpus, cores: int) -> int:
    """A compressed file is one task however large it is, so a few of them share out the idle cores."""
    size, tasks = corpus.listing.size or 0, max(1, corpus.listing.most_tasks)
    if not isinstance(corpus.source, FileSource) or size < tasks * _BYTES_PER_THREADED_TASK:
        return 1
    return min(-(-cores // tasks), _MOST_THREADS)
