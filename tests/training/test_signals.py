"""A signal at any moment leaves weights that fit the history, and a script that can go on."""

import pytest

each_run = pytest.mark.parametrize(
    ("method", "company"),
    [("Optimizer", False), ("Optimizer", True), ("DiLoCo", False)],
    ids=["Optimizer", "Optimizer with a second peer", "DiLoCo"],
)


def signalled(run, method, company, action, tries):
    """Returns what the action returns. The script raises at the first wrong weight."""
    peers = []
    for _ in range(1 + company):
        peers.append(run.spawn(peers, actor="tests.training.signalled:Signalled"))
        peers[-1].call("open", method=method)
    if company:
        peers[0].worker.begin("keep_company")
    peers[-1].worker.begin(action, tries=tries)
    result = peers[-1].worker.finish(timeout=150)
    if company:
        with pytest.raises(RuntimeError, match="did not answer"):  # it has found nothing wrong
            peers[0].worker.finish(timeout=0)
    return result


@each_run
def test_a_handler_may_close_the_optimizer_and_save_a_whole_checkpoint(run, method, company):
    assert signalled(run, method, company, "close_in_a_handler", tries=200) == 200


@each_run
def test_training_goes_on_rightly_after_a_caught_ctrl_c(run, method, company):
    assert signalled(run, method, company, "catch_ctrl_c", tries=400) >= 395
