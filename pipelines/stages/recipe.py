"""What every task needs to know about the build."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shardmill.pipelines.tokenizer.frozen import FrozenTokenizer
from shardmill.schemas.config import Settings


@dataclass(frozen=True)
class Recipe:
    settings: Settings
    tokenizer: FrozenTokenizer
    source_kind: str
    source_fingerprint: str
    parts_folder: Path
    dataset_folder: Path
    """Where the dataset is put together, before it is published."""

    @property
    def dtype(self) -> np.dtype[np.unsignedinteger]:
        return np.dtype(self.tokenizer.identity.dtype)

    @property
    def markers(self) -> int:
        """Tokens that each document gains: BOS and EOS."""
        return bool(self.settings.bos) + self.settings.eos
