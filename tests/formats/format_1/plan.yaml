# A plan of lit_efficient, format 1. It holds for the hardware and batch that it was made on.
#   lightning fit --config YOUR_CONFIG --config THIS_FILE
trainer:
  strategy: auto # takes the planner's place; DDP on several devices
  precision: 32-true
  callbacks+:
    - class_path: lit_efficient.ChunkedLoss # the loss without its full logits
      init_args:
        chunk_tokens: 1024
    - class_path: lit_efficient.ActivationCheckpointing # computes activations again, to make room
      init_args:
        policy: "full"
        fraction: 0.5
    - class_path: lit_efficient.LeanOptimizer # the update as one kernel
      init_args:
        name: "fused"
    - class_path: lit_efficient.MicroBatching # each batch in pieces, with the whole batch's gradient
      init_args:
        size: 4
        memory_limit: "500KiB"
    - class_path: lit_efficient.DataPreloading # adds workers only if the step waits for data
