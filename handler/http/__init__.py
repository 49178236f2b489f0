"""Between the sockets and Flask. No thread ever waits for a caller, so a slow one holds only its own buffers."""
