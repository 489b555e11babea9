# A billion parameters. With their gradients and AdamW's state, they take 16 GB before any activations.
# If a rank has less than about 20 GB, the state is sharded. Each rank then needs 8 GB for weights and gradients,
# plus its shard of the 8 GB of state.
seed_everything: 0
trainer:
  accelerator: gpu
  precision: bf16-mixed
  strategy:
    class_path: lightning_hetero.HeteroStrategy
    init_args:
      global_batch_size: 256
      max_batch_size: 8
  max_steps: 20000
  gradient_clip_val: 1.0
model: {layers: 22, width: 2048, heads: 16, kv_heads: 4, hidden: 5632, lr: 0.0004}
data: {context: 2048}
