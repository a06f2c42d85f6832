# lightning.pytorch==2.6.6
seed_everything: true
trainer:
  accelerator: auto
  strategy:
    class_path: lightning_distinit.AffinityModelParallelStrategy
    init_args:
      affinity: node
      l2_fetch_granularity: 64
      configure_logging: true
      failure_guard: true
      stall_timeout: 0:20:00
      preemption_checkpoint: run/preempted.ckpt
      data_parallel_size: auto
      tensor_parallel_size: auto
      save_distributed_checkpoint: true
      process_group_backend: null
      timeout: 0:10:00
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins:
  - class_path: lightning_distinit.SlurmAutoEnv
    init_args:
      auto_requeue: false
      requeue_signal: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
data: null
optimizer: null
lr_scheduler: null
ckpt_path: null
weights_only: null
