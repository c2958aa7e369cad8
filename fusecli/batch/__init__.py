"""Many jobs: finding them, and running them here, in worker processes or on a cluster."""
