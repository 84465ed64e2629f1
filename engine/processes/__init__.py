"""Processes, sockets and signals. Start at `supervisor`."""
