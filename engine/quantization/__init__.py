"""Quantized weight formats. Each is read into the one form of `weight`, so a new format needs no kernel."""
