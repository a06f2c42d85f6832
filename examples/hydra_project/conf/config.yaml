defaults:
  - _self_
  - optional cluster: null

seed: 0

model:
  width: 64
  dropout: 0.1
  learning_rate: 0.01

trainer:
  _target_: lightning.pytorch.Trainer
  strategy:
    _target_: lightning_distinit.AffinityDDPStrategy
  plugins:
    - _target_: lightning_distinit.SlurmAutoEnv
  devices: auto
  accelerator: auto
  max_epochs: 5
  log_every_n_steps: 4
  enable_progress_bar: false
  enable_model_summary: false
  # This folder has a time stamp. A requeued job still goes on in that of its first attempt.
  default_root_dir: ${hydra:runtime.output_dir}
  logger:
    _target_: lightning.pytorch.loggers.CSVLogger
    save_dir: ${hydra:runtime.output_dir}
  callbacks:
    - _target_: lightning.pytorch.callbacks.ModelCheckpoint
      monitor: val_loss
      save_last: true
