"""The load generator behind `mainstay bench`."""
