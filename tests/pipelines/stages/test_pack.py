import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardmill.pipelines.stages.packing import pack_concat


@given(st.lists(st.integers(1, 40), min_size=1, max_size=30), st.integers(1, 17), st.data())
def test_packing_loses_and_invents_nothing(lengths, max_seq_len, data):
    stream = [(document, token) for document, length in enumerate(lengths) for token in range(length)]
    skip = data.draw(st.integers(0, len(stream) - 1))
    tokens = data.draw(st.integers(1, len(stream) - skip))

    packed = []
    for document, offset, length, start in zip(
        *pack_concat(np.array(lengths), -skip, tokens, max_seq_len), strict=True
    ):
        assert length > 0
        assert start == len(packed)
        assert start // max_seq_len == (start + length - 1) // max_seq_len
        packed += [(document, token) for token in range(offset, offset + length)]
        assert offset == 0 or start % max_seq_len == 0

    assert packed == stream[skip : skip + tokens]
