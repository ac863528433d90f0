"""Finds peers whose model or run settings differ from the others', and names the difference."""

from __future__ import annotations

import concurrent.futures
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from zswarm.dashboard import parse
from zswarm.dashboard.overview import Finding
from zswarm.dashboard.peer_state import PeerState
from zswarm.dashboard.rounds import run_of
from zswarm.dashboard.wording import list_names, quoted
from zswarm.runtime.rpc import SCHEMA_TOPIC
from zswarm.swarm import Swarm
from zswarm.text import printable
from zswarm.wire import training
from zswarm.wire.schema import Schema

_WITHOUT_SETTINGS = training.Phase.LEFT, training.Phase.FOLLOWING
_MOST = 4  # differences that are looked into at once
_RETRY_SECONDS = 10.0
_REMEDY = "Give all peers the same model and settings, or each model its own run_id or prefix."

_Parties = dict[str, list[PeerState]]  # by digest


@dataclass
class _Split:
    """Two sets of peers that announce different digests for one prefix or run.

    A request to `topic` with a digest returns what that digest stands for, and `compare` puts the
    difference between two such answers into words.
    """

    prefix: str
    topic: str
    compare: Callable[[Any, Any], str | None]
    digests: tuple[str, str]  # the odd party first
    parties: tuple[list[PeerState], list[PeerState]]

    @property
    def key(self) -> tuple[str, ...]:
        return self.topic, *self.digests


class MismatchFinder:
    """Finds mismatches for one `OverviewCollector`, which calls it under its lock.

    Peers announce only digests. To name a difference, it asks one peer of each side, and caches the
    outcome.
    """

    def __init__(self, swarm: Swarm, timeout: float) -> None:
        self._swarm, self._timeout = swarm, timeout
        # For each split: its difference, or None and the time at which to ask again.
        self._known: dict[tuple[str, ...], tuple[str | None, float]] = {}

    def find(self, peers: Sequence[PeerState]) -> list[Finding]:
        splits = list(self._of_runs(peers))
        runs = {record.run_id for peer in peers for record in peer.training}
        split_runs = {split.prefix for split in splits}
        splits += (s for s in _of_prefixes(peers) if run_of(s.prefix, runs) not in split_runs)
        # A run has several prefixes, and one odd model shows under each. Report it once.
        distinct: dict[frozenset[str], _Split] = {}
        for split in splits:
            distinct.setdefault(frozenset(peer.id for peer in split.parties[0]), split)
        splits = list(distinct.values())[:_MOST]
        self._fetch_differences(splits)
        findings = [self._finding(split) for split in splits]
        return findings + self._turned_away({peer for f in findings for peer in f.peers}, peers)

    def _of_runs(self, peers: Sequence[PeerState]) -> Iterator[_Split]:
        """Splits among the optimizers of one run, by their settings or their frozen parameters."""
        for run_id in sorted({record.run_id for p in peers for record in p.training})[:64]:
            records = self._get(training.progress_key(run_id))
            configs: _Parties = defaultdict(list)
            frozen: _Parties = defaultdict(list)
            for peer in peers:
                progress = training.decode_progress(records.get(peer.id))
                if progress is not None and progress.phase not in _WITHOUT_SETTINGS:
                    configs[progress.config].append(peer)
                    if progress.frozen:
                        frozen[progress.frozen].append(peer)
            parties = configs if len(configs) > 1 else frozen
            yield from _splits(run_id, training.config_topic(run_id), _compare_configs, parties)

    def _get(self, key: str) -> dict[Any, Any]:
        try:
            records = self._swarm.get(key)
        except (ValueError, ImportError):  # a name that no optimizer can have; a tensor
            return {}
        return records if isinstance(records, dict) else {}

    def _fetch_differences(self, splits: list[_Split]) -> None:
        now, known = time.monotonic(), self._known
        self._known = {
            split.key: known[split.key]
            for split in splits
            if split.key in known and (known[split.key][0] or now < known[split.key][1])
        }
        new = [split for split in splits if split.key not in self._known]
        with concurrent.futures.ThreadPoolExecutor(2 * _MOST, "zswarm-collect") as pool:
            asked = [
                [pool.submit(self._fetch_side, split, side) for side in (0, 1)] for split in new
            ]
        for split, (odd, usual) in zip(new, asked, strict=True):
            try:
                difference = split.compare(odd.result(), usual.result())
            except Exception:  # no answer, or one of any shape
                difference = None
            self._known[split.key] = difference, now + _RETRY_SECONDS

    def _fetch_side(self, split: _Split, side: int) -> Any:
        """Ask one peer of that side what its digest stands for. Prefers one that has answered."""
        me = self._swarm.peer_id
        peer = min(split.parties[side], key=lambda peer: (peer.report is None, peer.id == me))
        return self._swarm.request(peer.id, split.topic, split.digests[side], self._timeout)

    def _finding(self, split: _Split) -> Finding:
        odd, usual = split.parties
        cause = f"{list_names(odd)}: another model or other settings for {quoted(split.prefix)}"
        cause += f" than {list_names(usual)}."
        if difference := self._known[split.key][0]:
            cause += f"\nSeen from {min(peer.name for peer in odd)}, {printable(difference, 600)}."
        return Finding("mismatch", "problem", [peer.id for peer in odd], cause, _REMEDY)

    def _turned_away(self, named: set[str], peers: Sequence[PeerState]) -> list[Finding]:
        """Findings from the records that refused peers leave. Their scripts have often ended."""
        records = parse.read_records(self._get(training.MISMATCH_KEY), training.MismatchNote)
        offering = {(peer.id, offer.prefix) for peer in peers for offer in peer.info.offers}
        offering |= {(peer.id, record.run_id) for peer in peers for record in peer.training}
        return [
            Finding(
                "mismatch",
                "warning",
                [record.peer],
                f"{printable(record.name, 60)} was turned away from {quoted(record.prefix)}: "
                + printable(record.reason.partition("\n")[0], 600),
                _REMEDY,
            )
            for record in records
            if record.peer not in named and (record.peer, record.prefix) not in offering
        ]


def _of_prefixes(peers: Sequence[PeerState]) -> Iterator[_Split]:
    """Splits among the averagers of one prefix, by their schemas."""
    prefixes: dict[str, _Parties] = defaultdict(lambda: defaultdict(list))
    for peer in peers:
        for offer in peer.info.offers:
            if offer.schema:
                prefixes[offer.prefix][offer.schema].append(peer)
    for prefix, parties in sorted(prefixes.items()):
        yield from _splits(prefix, SCHEMA_TOPIC, _compare_schemas, parties)


def _splits(
    prefix: str, topic: str, compare: Callable[[Any, Any], str | None], parties: _Parties
) -> Iterator[_Split]:
    """Pair each minority with the usual party: the largest, and among equals the oldest."""

    def weight(digest: str) -> tuple[int, float, str]:
        party = parties[digest]
        return len(party), max(p.report.uptime if p.report else 0.0 for p in party), digest

    ranked = sorted(parties, key=weight, reverse=True)
    for odd in ranked[1:]:
        yield _Split(prefix, topic, compare, (odd, ranked[0]), (parties[odd], parties[ranked[0]]))


def _compare_schemas(odd: Any, usual: Any) -> str | None:
    return Schema.decode(odd).difference(Schema.decode(usual))


def _compare_configs(odd: Any, usual: Any) -> str | None:
    return training.config_difference(training.decode_config(odd), training.decode_config(usual))
