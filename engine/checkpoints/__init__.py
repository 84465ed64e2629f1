"""What a job keeps on disk: checkpoints, its identity, and dead letters."""
