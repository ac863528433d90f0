"""Matchmaking: how the peers that have called step() become groups.

Each is a *seeker* (`seeker.py`), and asks one *host* (`host.py`, chosen in `host_ranking.py`). The
host decides who makes a group (`grouping.py`) and plans its round (`plan.py`).
"""
