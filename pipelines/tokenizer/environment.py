"""Workers whose libraries are not the launcher's: test them, and use them where they are faster."""

import contextlib
import os
from typing import NamedTuple

from shardmill.pipelines.runtime.code_version import code_fingerprint, engine_versions, require_same_code
from shardmill.pipelines.runtime.events import note
from shardmill.pipelines.runtime.pool import Pool
from shardmill.pipelines.tokenizer.cache import entry_for, remember
from shardmill.pipelines.tokenizer.encoder import Encoder
from shardmill.pipelines.tokenizer.frozen import FrozenTokenizer, read_frozen_file
from shardmill.pipelines.tokenizer.probe import Probe, differs
from shardmill.schemas.errors import ShardmillError, TokenizerError

REFERENCE_LABEL = "tokenizers"
FAST_PYTHON_VARIABLE = "SHARDMILL_FAST_PYTHON"
"""It names a Python with tokenizers 1.x, which the workers take if that helps. `make shards` sets it."""


def load_encoder(tokenizer: FrozenTokenizer, dataset: str) -> Encoder:
    """Raises unless this process's libraries give AutoTokenizer's ids."""
    definition = tokenizer.definition(dataset)
    if engine_versions() == tokenizer.probed_versions:
        return Encoder(definition, tokenizer.parse_special, tokenizer.engine)
    try:
        encoder = Encoder(definition, tokenizer.parse_special, tokenizer.engine)
    except Exception as error:
        raise _unfit(tokenizer, str(error).partition("\n")[0][:200]) from None
    if objection := _objection(encoder, tokenizer, dataset):
        raise _unfit(tokenizer, objection)
    return encoder


def engine_label(tokenizer: FrozenTokenizer) -> str:
    """What computes the ids in this process. It is `REFERENCE_LABEL` for the library behind AutoTokenizer."""
    is_reference = engine_versions()["tokenizers"].startswith("0.")
    return tokenizer.engine.name if is_reference else f"{tokenizer.engine.name}, with tokenizers 1.x"


def _objection(encoder: Encoder, tokenizer: FrozenTokenizer, dataset: str) -> str:
    key = (tokenizer.identity.fingerprint, tokenizer.parse_special, tokenizer.engine.model_dump())
    verdict = entry_for(*key, tokenizer.probe.checksum) / "objection.txt"
    with contextlib.suppress(OSError, ValueError):
        if (text := verdict.read_text("utf-8")).endswith("\n"):  # or else it was cut short
            return text.strip()
    probe, objection = Probe.from_bytes(read_frozen_file(tokenizer.probe, dataset)), ""
    if failed := probe.failures(encoder.general.encode):
        objection = differs("tokenizers", failed)
    elif encoder.fast and (failed := probe.failures(encoder.encode)):
        objection = differs("gigatoken", failed)
    remember(verdict, f"{objection}\n")
    return objection


def _unfit(tokenizer: FrozenTokenizer, objection: str) -> TokenizerError:
    versions = " and ".join(f"{name} {number}" for name, number in engine_versions().items())
    gigatoken = tokenizer.probed_versions["gigatoken"]
    return TokenizerError(
        f"a worker with {versions} cannot run {tokenizer.identity.name}: {objection}.\n"
        f"Where the workers run, do: pip install 'tokenizers<0.24' gigatoken=={gigatoken}"
    )


class Workers(NamedTuple):
    python: str | None
    """None for the launcher's own."""
    versions: dict[str, str]
    """Of the engines there."""


def tested_workers(tokenizer: FrozenTokenizer, dataset: str, python: str) -> Workers:
    """Raises unless the libraries of this Python give AutoTokenizer's ids."""
    with Pool(1, python) as pool:
        return Workers(python, pool.submit(_try_here, code_fingerprint(), tokenizer, dataset).result())


def faster_workers(tokenizer: FrozenTokenizer, dataset: str, given: Workers, may_change: bool) -> Workers:
    """Those of `FAST_PYTHON_VARIABLE` if they are faster and just as exact, or else the `given` ones."""
    if tokenizer.engine.name != "tokenizers" or not given.versions["tokenizers"].startswith("0."):
        return given
    remedy = (
        "To try 1.x, install shardmill[worker] alone in another environment, and pass --worker-python "
        "ENV/bin/python. That is refused for the few tokenizers that 1.x gets wrong, such as BERT's"
    )
    if may_change and (python := os.environ.get(FAST_PYTHON_VARIABLE)):
        try:
            versions = tested_workers(tokenizer, dataset, python).versions
            if versions["tokenizers"].startswith("0."):
                raise TokenizerError("it has no tokenizers 1.x")
        except (ShardmillError, OSError) as error:
            remedy = f"The workers in {python} were passed over: {str(error).splitlines()[0]}"
        else:
            note(f"The workers use tokenizers {versions['tokenizers']}, as tested in {python}")
            return Workers(python, versions)
    note(f"This is the slow path: transformers holds tokenizers at 0.23, far slower than 1.x. {remedy}")
    return given


def _try_here(code: str, tokenizer: FrozenTokenizer, dataset: str) -> dict[str, str]:
    require_same_code(code)
    if tokenizer.engine.name != "none":
        load_encoder(tokenizer, dataset)
    return engine_versions()
