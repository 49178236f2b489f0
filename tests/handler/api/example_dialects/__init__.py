"""Dialects that are each one file. The tests serve them as if they stood in `handler/api/`."""
