"""Runs the real training machines under seeded faults.

Below them, membership, rounds and downloads are replaced by models of what those layers promise,
and of every failure that they may report. The layers themselves have their own schedules in
`sim/schedule.py`. A step here therefore costs a few events, and a schedule can hold many.
"""
