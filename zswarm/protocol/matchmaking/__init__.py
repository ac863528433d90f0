"""How seekers become a group."""
