"""Messages of state transfer."""

MESSAGES = ()
