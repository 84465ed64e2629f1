"""Running a job's interceptors on the hosts of a Ray cluster. Start at `backend`."""
