# The fastest way that fits, on any module:
#   lightning fit --config YOUR_CONFIG --config configs/fastest.yaml
trainer:
  devices: 1
  strategy:
    class_path: lit_efficient.EfficientStrategy
    init_args:
      allow: [mixed_precision] # changes the numbers; used where the hardware has it, unless 32 bits time faster
