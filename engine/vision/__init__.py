"""Runs a model's vision tower, which is transformers' own, in slices between the engine's steps."""
