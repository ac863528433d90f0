"""`zswarm doctor`: checks this machine and its connection to a swarm."""
