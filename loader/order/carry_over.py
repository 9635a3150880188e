"""How a state carries over to other sources or weights."""

from collections.abc import Sequence

import numpy as np

from shardmill.loader.order.mixture import taken_as_stream
from shardmill.loader.order.plan import mixture_of, order_of
from shardmill.loader.order.state import Identity, State, pack_offsets
from shardmill.schemas.errors import StateError


def carry_over(old: State, sources: Sequence[Identity], weights: Sequence[float]) -> State:
    """`old` for these sources and weights. A source that both have goes on from its next row."""
    new = old.model_copy(update={"sources": list(sources), "weights": list(weights)})
    known = [source.fingerprint for source in old.sources]
    if not weights:
        if old.weights and sources[0].fingerprint in known:
            raise StateError(
                "the state is a mixture's; to go on with one of its sources, give it as {path: 1}"
            )
        if known == [sources[0].fingerprint]:
            return new
        lanes = min(old.lanes, max(1, sources[0].rows // old.run))
        return new.model_copy(update={"epoch": 0, "position": 0, "offsets": [], "lanes": lanes})
    if old.weights:
        had = mixture_of(old).taken(old.position)
    else:
        had = taken_as_stream(order_of(old, old.sources[0]), old.epoch, old.position)[None]
    taken = dict(zip(known, had, strict=True))
    new = new.model_copy(update={"epoch": 0, "offsets": [[] for _ in sources]})
    mixture, nothing = mixture_of(new), np.zeros(old.lanes, np.int64)
    mixture.go_on_from(old.position, np.stack([taken.get(source.fingerprint, nothing) for source in sources]))
    return new.model_copy(update={"offsets": pack_offsets(mixture.offsets)})
