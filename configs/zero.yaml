# Shares the optimizer's state and the gradients out over all GPUs. It goes on top of any config:
#   lightning fit --config configs/finetune.yaml --config configs/zero.yaml
# Without a GPU, `--trainer.devices 2` runs two CPU processes. The loader's `batch_size` is each rank's.
trainer:
  devices: auto
  strategy:
    class_path: lit_efficient.ZeroStrategy
    init_args:
      stage: 2 # 1 shards only the optimizer's state; 3 also the weights
      offload: false # true keeps the shards in host memory, which helps on a single GPU too
      engine: auto # or torch, or deepspeed
  callbacks+:
    - class_path: lit_efficient.MicroBatching # fits each rank's batch in memory, and weights the ranks by their labels
