"""Run the job on this machine: start its worker processes, and choose their environment."""

import contextlib
import importlib
import os
import shutil
import subprocess
import threading
from multiprocessing.pool import ThreadPool

from shardmill.pipelines.runners.base import Runner
from shardmill.pipelines.runtime.code_version import code_fingerprint, engine_versions, require_same_code
from shardmill.pipelines.runtime.events import emit
from shardmill.pipelines.runtime.pool import Pool, available_cores
from shardmill.pipelines.sources.files import FileSource
from shardmill.pipelines.sources.registry import source_kind
from shardmill.pipelines.stages.context import BuildContext
from shardmill.pipelines.stages.prepare import OpenCorpus
from shardmill.pipelines.stages.tokenize import preload
from shardmill.pipelines.tokenizer import FrozenTokenizer, Workers, faster_workers, obtain_tokenizer, warm_up
from shardmill.schemas.config import DataConfig
from shardmill.schemas.errors import ConfigError

_BYTES_PER_EARLY_WORKER = 2**23
_BYTES_PER_THREADED_TASK = 2**22
# One thread reads and parses a file, and it cannot keep more than these busy.
_MOST_THREADS = 4
# Their pieces need nothing that tokenizers 1.x would break, as a plug-in's may need transformers.
_BUILT_IN_SOURCES = ("local", "hf", "demo")
_IN_POOL = "shardmill.pipelines.runners.in_pool"


class OnThisMachine(Runner):
    def __init__(self, config: DataConfig) -> None:
        super().__init__(config)
        self._size = config.workers or available_cores()
        self._workers = Workers(_worker_python(config), engine_versions())
        self._pool = Pool(self._size, emit, self._workers.python)
        self._beam: threading.Thread | None = None

    def start(self, draft: str, corpus: OpenCorpus, will_build: bool) -> FrozenTokenizer:
        self._pool.threads = _threads_per_task(corpus, self._size)
        # A small corpus leaves some workers unstarted.
        early = min(self._size, 1 + (corpus.listing.size or 0) // _BYTES_PER_EARLY_WORKER) * will_build
        # Importing Beam takes seconds, so the workers get ready meanwhile.
        with ThreadPool(1) as thread:
            freezing = thread.apply_async(self._freeze, (draft, early))
            importlib.import_module(_IN_POOL).check_options(self._config.beam_options)
            return freezing.get()

    def _freeze(self, draft: str, early: int) -> FrozenTokenizer:
        pool, python = self._pool, self._workers.python
        if python:
            pool.submit(require_same_code, code_fingerprint()).result()
            self._workers = Workers(python, pool.submit(engine_versions).result())
        with Pool(1, emit) as apart:
            # Another environment has no transformers to freeze with.
            freezing = (apart if python else pool).submit(obtain_tokenizer, self._config, draft)
            for _ in range(early - 1):
                pool.submit(preload)
            tokenizer = freezing.result()
        for _ in range(early):
            pool.submit(warm_up, tokenizer, draft)
        return tokenizer

    def choose_workers(self, context: BuildContext) -> tuple[int, dict[str, str]]:
        config, given = self._config, self._workers
        may_change = config.engine == "auto" and not given.python and source_kind(config) in _BUILT_IN_SOURCES
        may_change &= not config.transform  # It may need transformers, as a plug-in may.
        self._workers = faster_workers(context.tokenizer, context.workspace.draft, given, may_change)
        if self._workers != given:
            self._pool.close()
            threads, self._pool = self._pool.threads, Pool(self._size, emit, self._workers.python)
            self._pool.threads = threads
        return self._size, self._workers.versions

    def run(self, context: BuildContext, corpus: OpenCorpus) -> None:
        """Beam runs in another thread, so that Ctrl-C reaches this one. Closing the pool then ends it."""
        from shardmill.pipelines.runners.in_pool import make_pipeline, original_error

        pipeline, errors = (
            make_pipeline(context, corpus, self._pool, self._size, self._config.beam_options),
            [],
        )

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


def _worker_python(config: DataConfig) -> str | None:
    """The interpreter that --worker-python names, once it is seen to have what a worker needs."""
    if not config.worker_python:
        return None
    python = shutil.which(os.path.expanduser(config.worker_python))
    probe = "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, ('shardmill', 'gigatoken'))))"
    with contextlib.suppress(OSError):
        if python and not subprocess.run([python, "-P", "-c", probe], capture_output=True).returncode:
            return os.path.abspath(python)
    raise ConfigError(
        f"--worker-python {config.worker_python} is no Python with shardmill[worker]; see `make worker`"
    )
