"""Items as bytes in shared memory. Start at `codec`."""
