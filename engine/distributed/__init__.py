"""Tensor parallelism: how a model is split over ranks, and how the ranks talk to each other."""
