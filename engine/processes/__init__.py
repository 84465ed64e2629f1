"""Processes, sockets and signals. Start at `pool`."""
