"""Carries out what `protocol.training` decides, on real threads and tensors. It decides nothing."""
