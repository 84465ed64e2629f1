"""An epoch as the caller's process sees it. Start at `epoch`."""
