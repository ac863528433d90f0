"""Python runs this at its start in the processes of `slow` tests: see `quick_start` in conftest.py.

A process that imports torch and makes an optimizer spends a third of its time collecting garbage,
during the imports and at its exit.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
