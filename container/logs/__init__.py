"""Logging: every line of every process is one JSON object."""
