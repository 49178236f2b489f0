"""The CPU or GPU that a worker runs on: detection, the driver, and copies to and from it."""
