"""The simulator: the real state machines on a virtual clock and network.

One seed gives one history. `schedule.py` turns a seed into a run: it builds a `World`, makes its
peers step, draws faults with `faults.py`, and has `invariants.py` check the results.
"""
