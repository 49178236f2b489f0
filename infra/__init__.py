"""The commands that run on the user's machine. Nothing here may import torch or the `serve` extra."""
