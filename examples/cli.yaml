seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 5
  log_every_n_steps: 10
  # With no arguments, `strategy: hetero` is enough.
  strategy:
    class_path: lightning_hetero.HeteroStrategy
    init_args:
      global_batch_size: 64
      timeout: "0:05:00"
optimizer:
  class_path: torch.optim.Adam
  init_args:
    lr: 0.01
