"""Peers in child processes whose `ulimit -n` is too low."""

import subprocess
import sys

import pytest
import torch

import zswarm
from tests.cli.kit import running

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="has no such limit")

PRELUDE = """
import os, resource, sys
import psutil, zswarm.swarm

def leave_free(count):
    in_use = psutil.Process().num_fds() - 1  # counting them takes one
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (in_use + count, hard))
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
"""
STARTS = """
for free in range(64):
    restore = leave_free(free)
    try:
        zswarm.Swarm(sys.argv[1], secret="words", client_mode=free % 2 == 1).close()
        print("joined")
    except zswarm.ZswarmError as error:
        print(repr(error))
    restore()
"""
LISTENS = """
with zswarm.Swarm(role="node") as swarm:
    leave_free(30)
    print(swarm.address, flush=True)
    sys.stdin.readline()
    print(len([open(os.devnull) for _ in range(8)]))
"""
AVERAGES = """
import torch
with zswarm.Swarm(sys.argv[1], client_mode=True, peer_timeout=1, shared_memory=False) as swarm:
    averager = zswarm.Averager(swarm, [torch.ones(2**18)], prefix="p")
    leave_free(20)
    for call in (averager.step, averager.load_state_from_peers):
        try:
            call(timeout=1)
        except zswarm.ZswarmError as error:
            print(repr(error))
"""
SENDS = """
with zswarm.Swarm(sys.argv[1], shared_memory=False) as swarm:
    swarm.request(sys.argv[2], "length", os.urandom(60_000))  # opens the link for bulk data
    leave_free(2)
    print(swarm.request(sys.argv[2], "length", os.urandom(2**17)))
"""


def child(program, *arguments, **options):
    return running(PRELUDE + program, *arguments, program=[sys.executable, "-c"], **options)


def output_of(program, *arguments):
    with child(program, *arguments) as process:
        said, logged = process.communicate(timeout=120)
    assert process.returncode == 0, logged
    return said.splitlines()


def test_with_any_number_of_descriptors_a_peer_joins_or_names_the_limit():
    with zswarm.Swarm(secret="words") as first:
        lines = output_of(STARTS, first.address)
    assert all(line == "joined" or "ulimit -n" in line for line in lines), lines
    assert lines[0] != lines[-1] == "joined"


def test_a_peer_turns_newcomers_away_while_its_program_can_still_open_files(stack):
    process = stack.enter_context(child(LISTENS, stdin=subprocess.PIPE))
    address = process.stdout.readline().strip()
    with pytest.raises(zswarm.JoinError, match="raise its `ulimit -n`"):
        for _ in range(30):
            stack.enter_context(zswarm.Swarm(address, client_mode=True, join_timeout=2))
    said, logged = process.communicate("\n", timeout=60)
    assert (process.returncode, said) == (0, "8\n")
    assert logged.count("ulimit -n") == 1


def test_a_step_and_a_load_that_get_no_connection_name_the_limit(stack):
    swarm = stack.enter_context(zswarm.Swarm(peer_timeout=1))
    averager = stack.enter_context(zswarm.Averager(swarm, [torch.ones(2**18)], prefix="p"))
    stack.callback(averager.step(wait=False, timeout=None).cancel)
    lines = output_of(AVERAGES, swarm.address)
    assert ["ulimit -n" in line for line in lines] == [True, True], lines


def test_the_first_large_message_needs_no_descriptor():
    with zswarm.Swarm() as swarm:
        swarm.on("length", lambda sender, value: len(value))
        assert output_of(SENDS, swarm.address, swarm.peer_id) == [str(2**17)]
