"""What the router, the interceptors and the caller say to each other. Start at `messages`."""
