"""Identifies GPUs, assigns them to ranks, and configures NCCL, streams and the L2 cache."""
