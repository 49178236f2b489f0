"""Continuous batching: the engine loop and the scheduler. Nothing here imports torch."""
