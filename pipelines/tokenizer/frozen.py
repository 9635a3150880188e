"""What the job knows about a tokenizer that has been saved beside the shards."""

from pydantic import BaseModel

from shardmill.pipelines.storage.base import storage_for
from shardmill.pipelines.tokenizer.encoder import EngineChoice
from shardmill.schemas.errors import TokenizerError
from shardmill.schemas.files import Checksum, StoredFile
from shardmill.schemas.manifest import TokenizerIdentity
from shardmill.schemas.settings import Settings

PROBE_FILE = "probe.json.zlib"


class FrozenTokenizer(BaseModel, frozen=True):
    identity: TokenizerIdentity

    bos_token: str | None
    eos_token: str | None
    eos_is_own: bool = True
    """False if another token has taken its place, here and in `identity`."""
    adds_bos: bool
    """Whether AutoTokenizer starts a text with BOS."""
    eos_ends_turns: bool
    """Whether its own EOS ends chat turns, and not documents."""

    special_tokens: tuple[str, ...]
    named_tokens: dict[str, str]
    """Such as `eos_token`. A chat template gets them as variables."""
    parse_special: bool
    unsplittable: dict[int, str]
    """Special tokens that their spelling gives even when it is read as ordinary text."""

    engine: EngineChoice
    probed_versions: dict[str, str]
    probe: StoredFile
    """For workers with other versions. It lies beside the draft's files, and is not published."""
    remarks: tuple[str, ...] = ()
    """Choices that were made for the user, for the summary."""

    def definition(self, dataset: str) -> str:
        """The text of tokenizer.json, from the folder `dataset`."""
        return read_frozen_file(self.identity.definition(), dataset).decode()

    def decide_markers(self, settings: Settings) -> Settings:
        """`settings` with BOS decided. Raises if they ask for a marker that the tokenizer lacks."""
        # Naming the tokenizer's own EOS gives the same rows, and so the same fingerprint.
        settings = settings.model_copy(update={"eos_token": None if self.eos_is_own else self.eos_token})
        name, bos = self.identity.name, self.adds_bos if settings.bos is None else settings.bos
        if bos and self.identity.bos_id is None:
            raise TokenizerError(
                f"the tokenizer {name} has no BOS token. Pass --no-bos to do without, or set its "
                "`bos_token`, call `save_pretrained(DIR)` and pass --tokenizer DIR"
            )
        if settings.eos and self.identity.eos_id is None:
            known = ""
            if self.special_tokens:
                known = f"; its special tokens are {', '.join(self.special_tokens[:8])}"
            raise TokenizerError(
                f"the tokenizer {name} has no EOS token. Pass --no-eos to do without, or name the token that "
                f"ends a document with --eos-token{known}"
            )
        return settings.model_copy(update={"bos": bos})


def read_frozen_file(file: StoredFile, dataset: str) -> bytes:
    data = storage_for(dataset).read(f"{dataset}/{file.path}")
    if str(Checksum(data)) != file.checksum:
        raise TokenizerError(f"{dataset}/{file.path} changed during the build; build again")
    return data
