"""A late joiner loads distilgpt2 and its Adam state, about 1 GB, from a donor that keeps averaging.

    python examples/late_joiner_distilgpt2.py [--shared-memory]

Three processes: the donor, a partner for its rounds, and the joiner. The joiner checks that it
holds exactly one of the donor's versions, and reports how much extra memory the load took.
"""

import argparse
import hashlib
import multiprocessing
import threading

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import zswarm

MODEL = "distilbert/distilgpt2"
MEMORY_LIMIT = 1.25  # times the state


def blank_model():
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL))


def averager_for(swarm, model, **options):
    parameters = dict(model.named_parameters())
    return zswarm.Averager(swarm, parameters, prefix="distilgpt2", target_group_size=2, **options)


def adam_tensors(state):
    return [tensor for entry in state["state"].values() for tensor in entry.values()]


def fingerprint(tensors):
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().contiguous().numpy())
    return digest.hexdigest()


def donor(options):
    """Take one Adam step, then average with the partner until the joiner is done."""
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    adam = torch.optim.Adam(model.parameters(), lr=1e-5)
    tokens = torch.randint(model.config.vocab_size, (1, 32))
    model(tokens, labels=tokens).loss.backward()
    adam.step()
    adam.zero_grad()
    with zswarm.Swarm(name="donor", **options) as swarm, averager_for(swarm, model) as averager:
        averager.metadata = {"adam": adam.state_dict()}
        swarm.store("adam", fingerprint(adam_tensors(adam.state_dict())), ttl=600)
        rounds = 0
        while True:
            result = averager.step(timeout=300)
            rounds += 1
            # Only this thread changes the weights, so it can read them without the lock.
            swarm.store("weights", fingerprint(model.parameters()), ttl=600, subkey=str(rounds))
            if any(result.gathered.values()):
                return


def partner(options):
    """Move the weights before every round, so that no two versions are alike."""
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    with (
        zswarm.Swarm(name="partner", **options) as swarm,
        averager_for(swarm, model, allow_state_sharing=False) as averager,
    ):
        last = False
        while not last:
            with averager.get_tensors(), torch.no_grad():
                for parameter in model.parameters():
                    parameter.mul_(0.9999)
            last = bool(swarm.get("done"))
            averager.step(gather=last, timeout=300)


class PeakMemory:
    """How far this process's resident memory rises above its level at the start."""

    def __enter__(self):
        self.process, self.stop = psutil.Process(), threading.Event()
        self.start = self.peak = self.process.memory_info().rss
        self.thread = threading.Thread(target=self.sample)
        self.thread.start()
        return self

    def sample(self):
        while not self.stop.wait(0.002):
            self.peak = max(self.peak, self.process.memory_info().rss)

    def __exit__(self, *error):
        self.stop.set()
        self.thread.join()
        self.extra = self.peak - self.start


def wait_for_round(swarm, number, others):
    """Return the fingerprint of the donor's weights after that round."""
    while str(number) not in (rounds := swarm.get("weights") or {}):
        for process in others:
            process.join(0.02)
            if process.exitcode is not None:
                raise SystemExit(f"the {process.name} ended early")
    return rounds[str(number)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shared-memory", action="store_true", help="instead of loopback TCP")
    options = {"shared_memory": parser.parse_args().shared_memory}
    torch.set_num_threads(1)
    context = multiprocessing.get_context("spawn")
    with zswarm.Swarm(name="joiner", **options) as swarm:
        options["initial_peers"] = swarm.address
        others = [
            context.Process(target=role, args=(options,), name=role.__name__, daemon=True)
            for role in (donor, partner)
        ]
        for process in others:
            process.start()
        model = blank_model()
        wait_for_round(swarm, 1, others)

        with averager_for(swarm, model) as averager, PeakMemory() as memory:
            loaded = averager.load_state_from_peers()
        rounds, latest = loaded.version[0], len(swarm.get("weights"))

        adam = adam_tensors(loaded.metadata["adam"])
        size = sum(tensor.nbytes for tensor in [*model.parameters(), *adam])
        identical = fingerprint(model.parameters()) == wait_for_round(swarm, rounds, others)
        identical &= fingerprint(adam) == swarm.get("adam")
        torch.optim.Adam(model.parameters()).load_state_dict(loaded.metadata["adam"])
        swarm.store("done", True, ttl=600)
        for process in others:
            process.join()

    print(f"loaded {size / 1e6:.0f} MB in {loaded.seconds:.1f} s")
    print(f"it is the state after round {rounds}; the donor had finished round {latest} by then")
    print(f"bit-identical: {'yes' if identical else 'NO'}")
    print(f"extra memory: {memory.extra / 1e6:.0f} MB, {memory.extra / size:.2f} times the state")
    if not identical or memory.extra > MEMORY_LIMIT * size or any(p.exitcode for p in others):
        raise SystemExit("failed")


if __name__ == "__main__":
    main()
