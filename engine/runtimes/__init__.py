"""The ways to run a plan: under a supervisor, inline, or in a simulation. Start at `executors`."""
