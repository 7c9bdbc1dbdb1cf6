"""Many mixed requests and faults against a server, which must lose nothing else."""
