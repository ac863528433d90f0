"""`zswarm demo`: trains a small model on several peers of this machine."""
