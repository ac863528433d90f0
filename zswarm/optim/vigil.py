"""Waits for one round, with an eye on the board."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import time
from collections.abc import Callable

from zswarm.averager import Averager
from zswarm.errors import NoGroupError
from zswarm.optim.seat import Seat, Wait
from zswarm.results import GroupRules, RoundResult

# Without a timeout an averager seeks a group for 60 s, and then goes on while data moves.
SEEK_LIMIT = 50.0


class Overtaken(Exception):
    """The board has changed, so that the group that we seek will not form."""


def watch_round(
    seat: Seat,
    wait: Wait,
    averager: Averager,
    weight: float,
    gather: bytes,
    rules: GroupRules,
    overtaken: Callable[[], bool],
) -> RoundResult:
    """A matchmaking_time beyond the averager's limit is served by seeking again and again."""
    everyone = set(rules.expect or ())
    deadline = time.monotonic() + (rules.matchmaking_time or 0.0)

    def in_run_terms(text: str) -> str:
        return text.replace(averager.prefix, seat.options.run_id)

    def explain() -> str:
        return in_run_terms(averager.waiting_for()) or "a round is being committed"

    while True:
        began = time.monotonic()
        insisting = wait.left is None and deadline - began > SEEK_LIMIT
        now = dataclasses.replace(
            rules,
            matchmaking_time=SEEK_LIMIT if insisting else max(0.0, deadline - began),
            min_contributors=max(rules.min_contributors, len(everyone) * insisting),
        )
        future = averager.step(
            weight=weight, gather=gather, timeout=wait.left, wait=False, rules=now
        )
        future.add_done_callback(lambda _: seat.news.set())
        try:
            while not future.done():
                lost = insisting and len(everyone - seat.others().keys()) > 1
                # A cancel fails once we hold the result, so no commit of our own is ever lost.
                if (overtaken() or lost) and future.cancel():
                    raise Overtaken
                wait.pause("averaging", explain)
        except BaseException:
            if not future.cancel():  # an interrupt during the commit
                concurrent.futures.wait([future], timeout=1.0)
                seat.method.discard()
            raise
        try:
            return future.result()
        except NoGroupError as error:
            if not insisting or time.monotonic() - began < SEEK_LIMIT:
                raise type(error)(in_run_terms(str(error))) from None
        finally:
            del future  # or an error's traceback would keep itself alive through this frame
