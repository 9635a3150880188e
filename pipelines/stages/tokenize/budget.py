"""What is left of `max_samples` and `max_tokens`."""

from dataclasses import dataclass
from typing import Self

from shardmill.schemas.settings import Settings

UNLIMITED = 2**62


@dataclass(frozen=True)
class Budget:
    documents: int
    tokens: int

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(settings.max_samples or UNLIMITED, settings.max_tokens or UNLIMITED)

    @property
    def is_spent(self) -> bool:
        return self.documents <= 0 or self.tokens <= 0

    def less(self, documents: int, tokens: int) -> "Budget":
        return Budget(self.documents - documents, self.tokens - tokens)
