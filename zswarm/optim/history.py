"""The chain of rounds that made a model. Same history, same model."""

from __future__ import annotations

import hashlib
import secrets
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

Tally = Annotated[int, Meta(ge=0, le=2**59)]
Head = Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]

# Merit settles chains of equal length before the hash does.
YIELDS, PLAIN, PREFERRED = 0, 1, 2


def digest(*parts: object) -> str:
    return hashlib.blake2b("\n".join(map(str, parts)).encode(), digest_size=16).hexdigest()


class History(Struct, frozen=True):
    head: Head
    step: Tally = 0  # global steps
    rounds: Tally = 0  # links of the chain: steps, fragments of steps, and repairs
    samples: Tally = 0
    merit: Annotated[int, Meta(ge=YIELDS, le=PREFERRED)] = PLAIN
    drifted: bool = False  # the next round averages the parameters themselves

    @classmethod
    def fresh(cls, merit: int = PLAIN) -> History:
        return cls(secrets.token_hex(16), merit=merit)

    @property
    def rank(self) -> tuple[int, int, int]:
        """A strict total order in which a chain is above each of its ancestors."""
        return self.samples, self.rounds * 4 + self.merit, int(self.head[:15], 16)

    def extended(self, round_id: str, samples: int, steps: int, drifted: bool = False) -> History:
        return History(
            digest(self.head, round_id),
            self.step + steps,
            self.rounds + 1,
            min(self.samples + samples, 2**59),
            drifted=drifted,
        )

    def edited(self, fingerprint: str) -> History:
        """The chain of a peer whose script has replaced the weights.

        Before any training the script's weights are meant to replace the random ones, and peers
        that load the same file get the same head. Later the run's own weights win.
        """
        if self.rounds == 0:
            return History(digest(fingerprint), merit=PREFERRED)
        return replace(self, head=digest(self.head, fingerprint), merit=YIELDS)
