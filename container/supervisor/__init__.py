"""The supervisor: the process that holds the sockets, starts all the others and runs the watchdog."""
