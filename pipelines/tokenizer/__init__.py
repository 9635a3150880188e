"""From a tokenizer's name to AutoTokenizer's ids. The rest of the job uses only the names below.

The launcher calls `obtain_tokenizer`, which loads the tokenizer, saves it, and chooses an engine by a probe.
A task gives that `FrozenTokenizer` to a `CheckedEncoder`, and never learns which engine runs.
"""

from shardmill.pipelines.tokenizer.auto import adds_bos, load_frozen, reference_ids
from shardmill.pipelines.tokenizer.checked import CheckedEncoder, unload, warm_up
from shardmill.pipelines.tokenizer.cuts import Encode
from shardmill.pipelines.tokenizer.encoded import Encoded, Ids
from shardmill.pipelines.tokenizer.environment import (
    REFERENCE_LABEL,
    Workers,
    engine_label,
    faster_workers,
    load_encoder,
    tested_workers,
)
from shardmill.pipelines.tokenizer.frozen import FrozenTokenizer, read_frozen_file
from shardmill.pipelines.tokenizer.obtain import TokenizerRequest, obtain_tokenizer
from shardmill.pipelines.tokenizer.special_tokens import (
    SpecialTokenSample,
    check_special_tokens,
    pattern_for,
    special_token_remarks,
)
from shardmill.pipelines.tokenizer.tokenizers_engine import TokenizersEngine

__all__ = [
    "REFERENCE_LABEL",
    "CheckedEncoder",
    "Encode",
    "Encoded",
    "FrozenTokenizer",
    "Ids",
    "SpecialTokenSample",
    "TokenizerRequest",
    "TokenizersEngine",
    "Workers",
    "adds_bos",
    "check_special_tokens",
    "engine_label",
    "faster_workers",
    "load_encoder",
    "load_frozen",
    "obtain_tokenizer",
    "pattern_for",
    "read_frozen_file",
    "reference_ids",
    "special_token_remarks",
    "tested_workers",
    "unload",
    "warm_up",
]
