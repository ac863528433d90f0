"""Makes each sample count once an epoch in the run's history.

The samples of all epochs, in their shuffled order, are numbered. Such a number is a *position*.

| file | its job |
|---|---|
| `sample_order.py` | From a position to an index of the dataset |
| `ranges.py` | Sets of positions |
| `ledger.py` | The positions that a history has used. Only rounds change it, so it decides. |
| `counted.py` | The positions in this peer's round buffer or local steps |
| `leases.py` | Who works on which positions. It only avoids double work. |
| `retries.py` | When a batch that is not finite is tried again, and when it is skipped |
| `plans.py` | Who yields when two loaders differ |
| `await_data.py` | The call in which a loader waits for positions, or for the end |
"""
