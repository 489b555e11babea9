seed_everything: 0
trainer:
  accelerator: hetero
  strategy:
    class_path: lightning_hetero.HeteroStrategy
    init_args:
      global_batch_size: 128
  # Otherwise each rank normalises its own share, and results depend on the split.
  sync_batchnorm: true
  max_epochs: 30
  logger:
    class_path: lightning.pytorch.loggers.MLFlowLogger
    init_args:
      experiment_name: resnet
      save_dir: mlruns
model:
  depth: 18
  lr: 0.1
