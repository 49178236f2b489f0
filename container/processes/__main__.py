"""Runs one of the supervisor's child processes."""

from mainstay.container.processes.launch import main

main()
