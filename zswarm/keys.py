"""Makes, writes and reads the keys that `Swarm(secret=...)` takes, as `zswarm keygen` does."""

from zswarm.net.secret import generate_key, read_key_file, write_key_file

__all__ = ["generate_key", "read_key_file", "write_key_file"]
