"""How soon a member is out after `zswarm revoke`, while a round fills every link."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from bench.harness import Run, scenario
from bench.peers import ZswarmPeer
from bench.processes import Worker, call_all, start_time
from bench.results import Figure, Table, Target
from bench.scenarios import amount
from bench.team import Setup, Team
from zswarm import keys
from zswarm.protocol.membership import MemberRevoked

RATE, ROUND_TRIP = 50.0, 0.1


class InvitedPeer(ZswarmPeer):
    """A member of its own, which takes no notice of being revoked, as a changed program would."""

    def join(self, address: str | None, **options: Any) -> str | None:
        os.environ["ZSWARM_STATE_DIR"] = self.cleanup.enter_context(tempfile.TemporaryDirectory())
        invitation = keys.invite(options.pop("owner_key"), f"member-{os.getpid()}")
        address = super().join(address, secret=invitation, **options)
        self.swarm.engine.on(MemberRevoked, lambda action: None)
        return address

    def member(self) -> str | None:
        return self.swarm.member

    def watch_for(self, member: str) -> None:
        """Note when that member has left this peer's view."""
        self._gone: list[float] = []

        def on_change() -> None:
            if all(peer.member != member for peer in self.swarm.peers()):
                self._gone.append(time.monotonic())
                unwatch()

        unwatch = self.swarm.watch("members", on_change)

    def gone_at(self) -> float:
        return self._gone[0]


class _InvitedTeam(Team):
    def _spawn(self, rank: int) -> Worker:
        host, setup = self.hosts[rank], self.setup
        assert host is not None
        sizes = {"size": setup.peers, "floats": setup.floats, "tensors": 1}
        actor = f"{__name__}:InvitedPeer"
        return self.run.spawn("zswarm", actor, host, rank=rank, ip=host.address, **sizes)


@scenario
def revoke(run: Run) -> Iterator[Table]:
    """One of four members is revoked in a round of 40 MB on slow links."""
    floats, owner_key = run.floats(10_000_000), keys.generate_owner_key()
    for peers in run.peers(4):
        setup = Setup("zswarm", peers, floats, rates=[RATE] * peers, round_trip=ROUND_TRIP)
        setup.swarm["owner_key"] = owner_key
        setup.averager.update(min_group_size=min(2, peers - 1), bandwidth=RATE)
        out = Figure("from the command's start until no survivor lists the member")
        result = Figure("and until the survivors' agreed result")
        with _InvitedTeam(run, setup) as team:
            team.play()
            for trial in range(run.rounds(peers)):
                victim = team.order[trial % len(team.order)]
                gone, agreed = _revoke_in_round(team, victim, owner_key)
                out.samples.append(gone)
                result.samples.append(agreed)
                team.replace(victim)
        title = f"revoke, {amount(floats)}, {peers} peers, {RATE:g} Mbit/s, {ROUND_TRIP * 1e3:g} ms"
        table = Table(title, [out, result])
        table.note = (
            "`zswarm revoke` starts a second into a round, on a machine of its own. The revoked "
            "peer tries to go on."
        )
        table.targets.append(Target("slowest removal", max(out.samples), 5.0, unit="s"))
        yield table


def _revoke_in_round(team: Team, victim: int, owner_key: str) -> tuple[float, float]:
    """Return the seconds until the last survivor has dropped the victim, and has its result."""
    ranks = [rank for rank in range(team.setup.peers) if rank != victim]
    survivors, member = [team.workers[rank] for rank in ranks], team.workers[victim].call("member")
    call_all(survivors, "watch_for", member=member)
    assert team.hosts[0] is not None
    owner = team.hosts[0].lab.host(rate=RATE, delay=ROUND_TRIP / 4)
    command = ["-m", "zswarm", "revoke", member, "--force", "--peers", team.addresses[ranks[0]]]
    team.fill()
    at = start_time()
    for worker in team.workers:
        worker.begin("timed", action="step", at=at)
    time.sleep(max(at + 1 - time.monotonic(), 0))
    with tempfile.TemporaryDirectory() as state:
        env = {**os.environ, "ZSWARM_SECRET": owner_key, "ZSWARM_STATE_DIR": state}
        env.pop("ZSWARM_SECRET_FILE", None)
        started = time.monotonic()
        owner.run([sys.executable, *command], env=env, check=True)
    answers = [worker.finish() for worker in survivors]
    # A result that includes the victim would mean that the round was too short to be interrupted.
    team.check(survivors, [answer[3] for answer in answers], ranks)
    gone = max(call_all(survivors, "gone_at"))
    return gone - started, max(answer[1] for answer in answers) - started
