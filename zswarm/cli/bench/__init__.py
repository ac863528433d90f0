"""`zswarm bench`: measures links and averaging rounds between machines."""
