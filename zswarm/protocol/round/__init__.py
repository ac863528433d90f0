"""How a group reaches one result, or none."""
