# @package _global_
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    nodes: 2
    tasks_per_node: 1 # One for each GPU. On a cluster that has them, add gpus_per_node.
    timeout_min: 60
    signal_delay_s: 120 # The time for one step and one checkpoint.
    max_num_timeout: 20 # With the default, 0, submitit doesn't requeue a job at its time limit.
