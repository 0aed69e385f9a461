"""Benchmarks of the layers against baseline implementations. Only the worker processes import PyTorch."""
