from collections import Counter

import pytest
import torch

from tests.averaging import values

SIZE = 20_000


@pytest.mark.slow
@pytest.mark.long
def test_sixty_four_processes_in_groups_of_eight_reach_the_global_mean_in_two_rounds(cast):
    options = {"size": SIZE, "target_group_size": 8, "min_group_size": 8}
    processes = cast.gather(64, averager=options, peer_timeout=60)
    held = {process.id: values(process.seed, SIZE) for process in processes}
    everyone = torch.stack(list(held.values())).mean(0)
    for _ in range(2):
        for process in processes:
            process.worker.begin("step", reset=False)
        reports = [process.finish() for process in processes]
        assert sorted(Counter(result.round_id for result, _ in reports).values()) == [8] * 8
        before = held
        held = {p.id: torch.from_numpy(t) for p, (_, t) in zip(processes, reports, strict=True)}
        for process, (result, _) in zip(processes, reports, strict=True):
            assert torch.equal(held[process.id], held[result.peers[0]])
            mean = torch.stack([before[peer] for peer in result.peers]).mean(0)
            torch.testing.assert_close(held[process.id], mean)
    for tensor in held.values():
        torch.testing.assert_close(tensor, everyone)
