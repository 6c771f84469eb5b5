# A plan of lit_efficient, format 1. It holds for the hardware and batch that it was made on.
#   lightning fit --config YOUR_CONFIG --config THIS_FILE
trainer:
  strategy: auto
  precision: 32-true
  callbacks+:
  - class_path: lit_efficient.ChannelsLast
  - class_path: lit_efficient.LeanOptimizer
    init_args:
      name: fused
  - class_path: lit_efficient.MicroBatching
    init_args:
      memory_limit: 2.2MiB
  - class_path: lit_efficient.DataPreloading
    init_args:
      num_workers: 0
