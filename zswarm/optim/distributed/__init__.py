"""Lets the ranks of one torch.distributed job act as one peer."""
