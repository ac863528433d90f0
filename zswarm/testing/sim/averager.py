"""A simulated averager, whose tensors are one number for each chunk.

Its chunks are sent without a copy, as the real ones are, so changing a buffer too early shows.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from msgspec.structs import replace

from zswarm.protocol.round.member import moves_data
from zswarm.protocol.round.work import (
    Abandon,
    Encode,
    Encoded,
    Prepare,
    Prepared,
    Reduce,
    Reduced,
    Stage,
    Staged,
    WorkFailed,
)
from zswarm.protocol.step_events import (
    AveragerOpened,
    CancelStep,
    CloseAverager,
    OpenAverager,
    StartStep,
    StepDone,
    StepFailed,
)
from zswarm.testing.sim.invariants import InvariantChecker
from zswarm.testing.sim.network import LazyPayload
from zswarm.testing.sim.process import Process
from zswarm.wire.member import AveragerInfo, Mode
from zswarm.wire.rounds import GroupMember, GroupRequest

PREFIX = "model"
SCHEMA = "0"
CHUNK_BYTES = 1 << 16
SPARSE_ELEMENTS = 1 << 19  # that a sparse chunk of that size spans


class SimAverager:
    def __init__(
        self, process: Process, ledger: InvariantChecker, wish: GroupRequest, chunks: int
    ) -> None:
        self.process = process
        self._ledger = ledger
        self.auxiliary = process.machine.mode is Mode.AUX
        self.wish = replace(
            wish,
            schema=SCHEMA,
            auxiliary=self.auxiliary,
            elements=chunks * (SPARSE_ELEMENTS if wish.dense_bytes else CHUNK_BYTES // 4),
            wire_bytes=chunks * CHUNK_BYTES,
        )
        self.values = [process.rng.random() for _ in range(chunks)]
        self.rounds = 0
        self.stepping = False
        self.hung = False  # its arithmetic never returns, though its network thread goes on
        self.last: StepDone | StepFailed | None = None
        self.on_end: Callable[[], object] = lambda: None
        self._staging = [math.nan] * chunks
        self._contributors: list[GroupMember] = []
        self._round = ""
        self._all_gather = False
        self._steps = 0
        process.handlers.update(
            {
                AveragerOpened: lambda _: None,
                Prepare: self._on_prepare,
                Encode: self._on_encode,
                Reduce: self._on_reduce,
                Stage: self._on_stage,
                Abandon: self._on_abandon,
                StepDone: self._on_done,
                StepFailed: self._on_failed,
            }
        )

    @property
    def offer(self) -> AveragerInfo:
        return AveragerInfo(PREFIX, SCHEMA, self.auxiliary)

    def open(self) -> None:
        self.process.handle(OpenAverager(self.offer))

    def reopen(self) -> None:
        """Close the averager in the middle of its step, and make another on the same swarm."""
        if self.stepping:
            self.process.clock.note(f"! {self.process.name} closes its averager")
            self._ledger.walked_out(self.process)
            self.process.handle(CloseAverager(PREFIX))
            self.open()

    def train(self) -> None:
        """Overwrite the tensors in place, which any chunk still queued will show."""
        self.values[:] = [self.process.rng.random() for _ in self.values]

    def step(self, weight: float = 1.0, timeout: float | None = None) -> None:
        """Start a step. When it ends, `last` has the outcome and `on_end` is called."""
        process = self.process
        self._steps += 1
        self.stepping = True
        gather = f"{process.id}:{self._steps}".encode()
        self._ledger.inputs[gather] = list(self.values)
        self._ledger.step_began(process, timeout)
        wish = replace(self.wish, weight=weight, gather=gather, rounds=self.rounds)
        process.handle(StartStep(PREFIX, wish, timeout))

    def cancel(self) -> None:
        self.process.handle(CancelStep(PREFIX))

    def _on_prepare(self, prepare: Prepare) -> None:
        begin = prepare.begin
        self._round, self._all_gather = begin.round, begin.all_gather
        self._contributors = [member for member in begin.members if member.mode is not Mode.AUX]
        self._staging[:] = [math.nan] * len(self.values)
        self.process.answer(Prepared(begin.round, [CHUNK_BYTES] * len(self.values)))

    def _on_encode(self, work: Encode) -> None:
        if not self.hung:
            payload = LazyPayload(self.values, work.chunk, CHUNK_BYTES)
            payload = payload.read() if self._all_gather else payload  # there, chunks are copies
            self.process.answer(Encoded(work.round, work.chunk, payload))

    def _on_reduce(self, work: Reduce) -> None:
        if self.hung or work.round != self._round:
            return
        total = 0.0
        for index, (member, payload) in enumerate(
            zip(self._contributors, work.payloads, strict=True)
        ):
            if member.weight > 0:
                own = member.peer == self.process.id and not self._all_gather
                value = self.values[work.chunk] if own else payload.buffer[0]
                if math.isinf(value):
                    self.process.answer(
                        WorkFailed(work.round, "nonfinite", "inf", work.chunk, index)
                    )
                    return
                total += member.weight * value
        self._staging[work.chunk] = total / sum(member.weight for member in self._contributors)
        payload = LazyPayload(self._staging, work.chunk, CHUNK_BYTES)
        self.process.answer(Reduced(work.round, work.chunk, payload))

    def _on_stage(self, work: Stage) -> None:
        if not self.hung and work.round == self._round:
            self._staging[work.chunk] = work.payload.buffer[0]
            self.process.answer(Staged(work.round, work.chunk))

    def _on_abandon(self, abandon: Abandon) -> None:
        self._round = ""
        if abandon.retire_staging:
            self._staging = [math.nan] * len(self.values)
        self._ledger.round_ended(self.process, abandon.round, committed=False)

    def _on_done(self, done: StepDone) -> None:
        applies = moves_data(done.begin) and not self.auxiliary
        if applies:
            self.values[:] = self._staging
        self.rounds = done.begin.rounds
        self._ledger.committed(self.process, done, self.values if applies else None)
        self._end(done)

    def _on_failed(self, failed: StepFailed) -> None:
        text = str(failed.text).partition("\n")[0]
        self.process.clock.note(f"{self.process.name} fails ({failed.failure}): {text}")
        self._end(failed)

    def _end(self, outcome: StepDone | StepFailed) -> None:
        self._ledger.step_ended(self.process, outcome)
        self.stepping, self.last = False, outcome
        self.on_end()
