"""The caller's side of a carrier: its epochs, its saved state, and its handle on the running graph."""
