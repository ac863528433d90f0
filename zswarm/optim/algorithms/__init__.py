"""The arithmetic of each training method, behind the one interface in `base.py`."""
