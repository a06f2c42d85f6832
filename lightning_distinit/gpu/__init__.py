"""Identifies GPUs, assigns them to ranks, explains NCCL, and configures the L2 cache."""
