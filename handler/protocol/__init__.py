"""What the supervisor and the HTTP workers share. It needs no library but msgspec."""
