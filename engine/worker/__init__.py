"""Running one replica of a node. Start at `interceptor`."""
