"""Reads a checkpoint's tensors, and puts each rank's part of them on its device."""
