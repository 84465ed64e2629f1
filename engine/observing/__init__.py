"""Sampling a job in the carrier's process, and showing it in the caller."""
