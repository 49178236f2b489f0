"""What each child process runs: `fetch`, `standby` (which forks engines) and `web` (which forks HTTP workers)."""
