"""The watchdog's decisions; `policy.py` is the place to start.

It is handed its clock and its processes, so all of it runs in a simulation too.
"""
