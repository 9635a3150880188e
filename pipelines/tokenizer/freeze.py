"""Save a tokenizer in the form that workers and users open, and find out how to run it."""

import functools
import json
import os
from pathlib import Path
from typing import Any

from shardmill.pipelines.runtime.code_version import engine_versions
from shardmill.pipelines.tokenizer.auto import GENERIC_CLASS, adds_bos, load_tokenizer, reference_ids
from shardmill.pipelines.tokenizer.choose import choose_engine
from shardmill.pipelines.tokenizer.cuts import Encode, possible_cuts
from shardmill.pipelines.tokenizer.frozen import PROBE_FILE, FrozenTokenizer
from shardmill.pipelines.tokenizer.markers import ends_only_turns
from shardmill.pipelines.tokenizer.original import departures, original_definition
from shardmill.schemas.files import Checksum, StoredFile
from shardmill.schemas.hashing import fingerprint_of
from shardmill.schemas.manifest import TOKENIZER_FOLDER, TokenizerIdentity


def freeze(
    name: str, location: str, revision: str | None, wanted_engine: str, parse_special: bool, dataset: Path
) -> FrozenTokenizer:
    """Save the tokenizer and its probe into the folder `dataset`. Call it in a throw-away process."""
    os.environ["TOKENIZERS_PARALLELISM"] = "true"  # Nothing else runs yet, so the probe gets every core.
    os.environ.pop("RAYON_NUM_THREADS", None)
    os.environ["TIKTOKEN_CACHE_DIR"] = ""  # It would keep a file's first content for as long as its path.
    tokenizer, folder = load_tokenizer(location, revision), dataset / TOKENIZER_FOLDER
    _save(tokenizer, folder)
    definition = (folder / "tokenizer.json").read_text("utf-8")
    values = json.loads(definition)

    reference = functools.partial(reference_ids, tokenizer, parse_special)
    cuts = possible_cuts(tokenizer.backend_tokenizer, values)
    engine, probe = choose_engine(wanted_engine, definition, parse_special, cuts, reference)
    (dataset / PROBE_FILE).write_bytes(probe.to_bytes())

    bos_id, eos_id, pad_id = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id
    identity = TokenizerIdentity(
        name=name,
        fingerprint=fingerprint_of([values, bos_id, eos_id, pad_id]),
        vocab_size=max(tokenizer.get_vocab().values()) + 1,
        bos_id=bos_id,
        eos_id=eos_id,
        pad_id=pad_id if pad_id is not None else eos_id or 0,
        files=[_describe(dataset, path) for path in sorted(folder.rglob("*")) if path.is_file()],
    )
    special = {token["id"]: token["content"] for token in values["added_tokens"] if token["special"]}
    original, vocab_file = original_definition(location, revision), tokenizer.init_kwargs.get("vocab_file")
    return FrozenTokenizer(
        identity=identity,
        bos_token=tokenizer.bos_token,
        eos_token=tokenizer.eos_token,
        adds_bos=adds_bos(tokenizer),
        eos_ends_turns=ends_only_turns(tokenizer.eos_token, str(tokenizer.chat_template or "")),
        special_tokens=tuple(special.values()),
        named_tokens={name: str(token) for name, token in tokenizer.special_tokens_map.items()},
        parse_special=parse_special,
        unsplittable={} if parse_special else _unsplittable(special, tokenizer.unk_token_id, reference),
        engine=engine,
        probed_versions=engine_versions(),
        probe=_describe(dataset, dataset / PROBE_FILE),
        remarks=tuple(departures(original, str(vocab_file), values, parse_special, reference)),
    )


def _describe(dataset: Path, path: Path) -> StoredFile:
    data = path.read_bytes()
    return StoredFile(path=path.relative_to(dataset).as_posix(), size=len(data), checksum=str(Checksum(data)))


def _unsplittable(special: dict[int, str], unknown_id: int | None, reference: Encode) -> dict[int, str]:
    """The special tokens that the model itself makes from their spelling, as T5's does with `</s>`."""
    made = set(reference([f"{token} a{token} {token}." for token in special.values()] or [""]).ids.tolist())
    return {id_: token for id_, token in special.items() if id_ in made and id_ != unknown_id}


def _save(tokenizer: Any, folder: Path) -> None:
    # Settings saved for inference or for regularization would cut, pad or randomize documents.
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    tokenizer.save_pretrained(folder)
    # transformers also records where it loaded from, which would make equal builds differ.
    path = folder / "tokenizer_config.json"
    settings = {
        name: value
        for name, value in json.loads(path.read_bytes()).items()
        if name not in ("is_local", "local_files_only", "name_or_path") and not name.endswith("_file")
    }
    path.write_text(json.dumps(_for_transformers_4(settings), indent=2, sort_keys=True) + "\n")


def _for_transformers_4(settings: dict[str, Any]) -> dict[str, Any]:
    """Trainers often have version 4, and 5 reads its spellings too."""
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = GENERIC_CLASS
    return settings
