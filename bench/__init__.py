"""Benchmarks, and the virtual networks that they and the tests run on. Linux only."""
