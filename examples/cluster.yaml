seed_everything: 0
trainer:
  accelerator: hetero
  max_epochs: 2
  log_every_n_steps: 10
  strategy:
    class_path: lightning_hetero.HeteroStrategy
    init_args:
      global_batch_size: 64
      cluster:
        class_path: lightning_hetero.RayCluster
        init_args:
          # "local" starts a private Ray. For a cluster: "auto", or "ray://HOST:10001" from outside it.
          address: local
optimizer:
  class_path: torch.optim.Adam
  init_args:
    lr: 0.01
