"""Configs, checkpoints, metrics, and the output directories of the commands."""
