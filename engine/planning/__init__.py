"""From a graph to the plain data that the router runs. Start at `planner`."""
