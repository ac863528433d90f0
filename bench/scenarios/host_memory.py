"""The host memory that training with zswarm takes, above plain torch."""

from __future__ import annotations

from collections.abc import Iterator

from bench.harness import Run, scenario
from bench.memory import MemoryMeter
from bench.processes import Worker, call_all, close_all
from bench.results import Table, Target

_UNIT = "B a parameter"
_STEPS = 3


@scenario
def memory(run: Run) -> Iterator[Table]:
    """Peak host memory of a running peer and of a joiner, above plain torch with AdamW."""
    size = run.floats(100_000_000)
    workers: list[Worker] = []
    with run.loopback() as host:

        def spawn() -> tuple[Worker, MemoryMeter]:
            workers.append(run.spawn("zswarm", "bench.memory_peer:MemoryPeer", host))
            workers[-1].finish()
            meter = MemoryMeter(workers[-1].process)
            workers[-1].call("build", size=size)
            return workers[-1], meter

        try:
            plain, meter = spawn()
            count = plain.call("train_alone", steps=_STEPS)
            base = meter.extra()
            close_all([workers.pop()])

            # A donor's snapshot is gone by the end, and the kernel keeps no peak of such memory.
            (donor, _), (running, running_meter) = spawn(), spawn()
            address = donor.call("wrap", address=None, shares=True)
            running.call("wrap", address=address, shares=False)
            call_all([donor, running], "train", contributors=2, steps=_STEPS)
            peaks = {"running peer": running_meter.extra()}

            # The run goes on during the download, so the joiner also holds a backlog of results.
            joiner, joiner_meter = spawn()
            joiner.begin("wrap", address=address, shares=False)
            hashes = call_all(workers, "train", contributors=3, steps=2)
            peaks["running peer, after the join"] = running_meter.extra()
            peaks["joiner"] = joiner_meter.extra()
        finally:
            close_all(workers)
    if len(set(hashes)) > 1:
        raise AssertionError("the peers did not train one model")
    table = Table(f"Peak host memory above plain torch: AdamW, {count / 1e6:.0f}M parameters", [])
    table.note = f"Plain torch takes {base / count:.1f} bytes a parameter."
    limits = {"running peer": 8.9, "joiner": 13.0} if run.chosen_floats is None else {}
    for label, peak in peaks.items():
        table.add(label, [(peak - base) / count], _UNIT)
        if label in limits:
            table.targets.append(Target(label, (peak - base) / count, limits[label], unit=_UNIT))
    yield table
