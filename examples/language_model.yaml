# Half a million parameters: about five minutes on two CPU cores.
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  strategy: hetero
  max_steps: 600
  gradient_clip_val: 1.0
model: {layers: 3, width: 128, heads: 4, kv_heads: 2, hidden: 320, lr: 0.003}
data: {context: 128, batch_size: 16}
