"""What outlives a run's peers: its last figures, its curves, and the swarm's events."""
