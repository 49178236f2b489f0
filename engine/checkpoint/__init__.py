"""Finds, downloads and describes a model. Nothing here imports torch, so `deploy` calls it too."""
