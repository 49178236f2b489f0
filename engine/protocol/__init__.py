"""The types that cross the engine's process boundary. They need no library but msgspec."""
