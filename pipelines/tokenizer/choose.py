"""Choose the engine, by comparing each with AutoTokenizer."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardmill.pipelines.tokenizer.boundaries import split_otherwise
from shardmill.pipelines.tokenizer.cuts import CutName, Encode
from shardmill.pipelines.tokenizer.encoder import Encoder, EngineChoice
from shardmill.pipelines.tokenizer.probe import Probe, differs
from shardmill.pipelines.tokenizer.probe_texts import (
    awkward_texts,
    character_groups,
    in_context,
    real_texts,
    runs,
)
from shardmill.pipelines.tokenizer.unicode import recent_code_points
from shardmill.schemas.errors import TokenizerError

_TRIAL_PIECE_CHARACTERS = 200


def choose_engine(
    wanted: str, definition: str, parse_special: bool, cuts: Sequence[CutName], reference: Encode
) -> tuple[EngineChoice, Probe]:
    """For the tokenizer.json in `definition`. Of `cuts`, only those that hold in a trial are kept."""
    values = json.loads(definition)
    real, awkward = real_texts(), awkward_texts(values["added_tokens"])
    probe = Probe.record(reference, [*real, *runs(), *awkward, *map(in_context, character_groups())])

    def encoder_for(choice: EngineChoice) -> Encoder:
        return Encoder(definition, parse_special, choice)

    choice = EngineChoice(name="tokenizers", reason="as asked")
    if wanted != "tokenizers":
        choice = _try_gigatoken(encoder_for, values, probe)
        if wanted == "gigatoken" != choice.name:
            raise TokenizerError(f"{choice.reason}; use --engine auto or --engine tokenizers")
    encoder = encoder_for(choice)
    # Beside gigatoken it has met the doubtful characters already, but any text may surround those.
    stop = len(real) + len(runs()) + len(awkward) if encoder.fast else None
    if failed := Probe(probe.texts[:stop], probe.hashes[:stop]).failures(encoder.general.encode):
        raise TokenizerError(
            f"{differs('tokenizers', failed)}, so this tokenizer does more than its tokenizer.json says, and "
            "its ids cannot be reproduced; choose another --tokenizer"
        )
    long_text = "".join([*real[::8], *awkward[-500:]])
    expected = reference([long_text]).ids
    kept = [
        cut
        for cut in cuts
        if np.array_equal(
            encoder.cutting([cut]).encode_in_pieces(long_text, _TRIAL_PIECE_CHARACTERS), expected
        )
    ]
    return choice.model_copy(update={"cuts": tuple(kept)}), probe


def _try_gigatoken(
    encoder_for: Callable[[EngineChoice], Encoder], values: dict[str, Any], probe: Probe
) -> EngineChoice:
    """It may get recent symbols wrong, which then go to `tokenizers`, and nothing else."""
    try:
        failed = probe.failures(encoder_for(EngineChoice(name="gigatoken")).encode)
        failed += map(in_context, split_otherwise(values))
        recent = recent_code_points()
        avoided = {
            ord(each) for text in failed for each in text if recent[ord(each)] and text == in_context(each)
        }
    except BaseException as error:  # A panic in a Rust library is no Exception.
        cause = re.split(r"\n|: (?=gigatoken|\[)", str(error))[0][:200]  # What follows is long, and no help.
        return EngineChoice(name="tokenizers", reason=f"gigatoken cannot run this tokenizer: {cause}")
    if unexplained := [text for text in failed if avoided.isdisjoint(map(ord, text))]:
        return EngineChoice(name="tokenizers", reason=differs("gigatoken", unexplained))
    reason = "it matches AutoTokenizer on real text and on every character"
    return EngineChoice(name="gigatoken", reason=reason, avoided=tuple(sorted(avoided)))
