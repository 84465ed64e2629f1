"""What an interceptor keeps current in shared memory, so that it can be read while it hangs or after it dies."""

Heartbeat = memoryview
"""A few integers, at the indices below."""
POSITION = 0
"""The position of the item in hand, or else `IDLE`, `NO_ITEM` or `CLOSING`."""
BEATS = 1
"""Raised whenever the clock for `timeout` starts again, other than by a new position."""
STEP = 2
"""Which node of its chain has the item: 0 for its own, 1 for the first follower, and so on."""

IDLE = -1
NO_ITEM = -2
CLOSING = -3
