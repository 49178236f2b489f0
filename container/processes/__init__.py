"""What each child process runs. These join the entry points of the engine and the handler to the supervisor."""
