"""What every engine gives for a batch of texts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.uint32]


class Encoded(NamedTuple):
    """Texts' ids end to end, without BOS or EOS."""

    ids: Ids
    lengths: NDArray[np.int64]

    @classmethod
    def join(cls, documents: Sequence[Ids]) -> "Encoded":
        ids = np.concatenate([np.empty(0, np.uint32), *documents])
        return cls(ids, np.array([len(document) for document in documents], np.int64))

    def documents(self) -> list[Ids]:
        return np.split(self.ids, np.cumsum(self.lengths))[:-1]

    def replace(self, documents: dict[int, Ids]) -> "Encoded":
        """With other ids for the texts that have these indexes."""
        if not documents:
            return self
        return Encoded.join([documents.get(index, ids) for index, ids in enumerate(self.documents())])
