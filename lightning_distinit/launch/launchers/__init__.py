"""One module for each launcher or platform. Each reads that launcher's variables and nothing else."""
