"""All decisions, as state machines without clock or I/O. Start at `router`."""
