"""The lines that tell a user how to join a swarm. They never hold its secret."""

from __future__ import annotations

from pathlib import PurePath

from zswarm import diagnostics
from zswarm.swarm import Swarm
from zswarm.wire.address import parse_address

_SCRIPT = """\
{imports}import torch, zswarm

swarm = zswarm.Swarm({arguments}){note}
model = torch.nn.Linear(8, 1)  # your model
sgd = torch.optim.SGD(model.parameters(), lr=0.01)
opt = zswarm.Optimizer(
    swarm, sgd, model=model, run_id="first-run", target_batch_size=256, max_steps=100
)
while not opt.finished:
    loss = model(torch.randn(32, 8)).square().mean()  # your loss
    loss.backward()
    opt.step(batch_size=32)
    opt.zero_grad()
    opt.report(loss=loss)
swarm.close()"""


def join_script(swarm: Swarm, key_file: str | None) -> str:
    """A whole script that trains in this swarm. `key_file` is the one that this peer was given."""
    address = swarm.address or next((p.address for p in swarm.peers() if p.address), None)
    if address is None:
        return ""
    arguments, imports, note = repr(address), "", ""
    if swarm.has_secret:
        name, note = PurePath(key_file or "swarm.key").name, "  # your copy of the swarm's key"
        if swarm.member is not None:  # this peer's own file is not for others
            name, note = "invitation.key", "  # your file from `zswarm invite`"
        arguments, imports = f"{arguments}, secret=Path({name!r})", "from pathlib import Path\n"
    elif not diagnostics.is_local(parse_address(address, argument="address")):
        arguments += ", insecure=True"
    return _SCRIPT.format(imports=imports, arguments=arguments, note=note)
