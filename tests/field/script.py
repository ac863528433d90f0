"""A careless user's script: no main guard, forked loader workers, and no call of close()."""

import sys
import threading

import torch

import zswarm

swarm = zswarm.Swarm(sys.argv[1], peer_timeout=1000)
tensor = torch.zeros(300_000)
averager = zswarm.Averager(swarm, [tensor], prefix=sys.argv[2], matchmaking_time=1000)


def poke(_):
    try:
        swarm.peers()
    except zswarm.ZswarmError as error:
        assert "forked child" in str(error)
    swarm.close()


for _ in range(2):
    loader = torch.utils.data.DataLoader(
        [1.0, 2.0], num_workers=1, multiprocessing_context="fork", worker_init_fn=poke
    )
    for batch in loader:
        tensor.fill_(batch.item())
        averager.step(timeout=30)

swarm.on("stuck", lambda *_: threading.Event().wait())
swarm.send(swarm.peer_id, "stuck", None)
future = averager.step(wait=False)
print(tensor.mean().item(), flush=True)
if sys.stdin.readline():
    print("waiting", flush=True)
    future.result()
