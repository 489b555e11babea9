# A billion parameters. With their gradients and AdamW's state, they take 16 GB before any activations.
# If a rank lacks that much, the state is sharded, and each rank needs 8 GB plus its part of the state's 8 GB.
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
