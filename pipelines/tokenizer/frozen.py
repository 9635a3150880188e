"""What the job knows about a tokenizer that has been saved beside the shards."""

from pydantic import BaseModel

from shardmill.pipelines.tokenizer.engines import EngineName
from shardmill.schemas.config import Settings
from shardmill.schemas.errors import TokenizerError
from shardmill.schemas.manifest import TokenizerIdentity


class FrozenTokenizer(BaseModel, frozen=True):
    identity: TokenizerIdentity
    special_tokens: tuple[str, ...]
    parse_special: bool
    adds_bos: bool
    """Whether AutoTokenizer starts a text with BOS."""
    engine: EngineName
    engine_reason: str
    witness: str | None = None
    """The reference's `sweep`, where workers may have other libraries than the launcher."""

    def decide_markers(self, settings: Settings) -> Settings:
        """`settings` with BOS decided. Raises if they ask for a marker that the tokenizer lacks."""
        bos = self.adds_bos if settings.bos is None else settings.bos
        markers = (("bos", bos, self.identity.bos_id), ("eos", settings.eos, self.identity.eos_id))
        for marker, wanted, token_id in markers:
            if wanted and token_id is None:
                raise TokenizerError(
                    f"the tokenizer {self.identity.name} has no {marker.upper()} token. Pass --no-{marker} "
                    f"to do without, or set its `{marker}_token`, call `save_pretrained(DIR)` and pass "
                    "--tokenizer DIR"
                )
        return settings.model_copy(update={"bos": bos})
