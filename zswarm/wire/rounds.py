"""Messages of matchmaking, scatter-reduce and commit."""

MESSAGES = ()
