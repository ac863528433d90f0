"""Held-out loss against bytes on the wire, for each training method."""
