# The least memory with the same gradients, on any module, at some cost in speed:
#   lightning fit --config YOUR_CONFIG --config configs/least-memory.yaml
# If you know how much memory you have, `strategy: efficient` with a `memory_limit` is faster.
trainer:
  callbacks+:
    - class_path: lit_efficient.FlashAttention # no memory quadratic in the length
    - class_path: lit_efficient.ChunkedLoss # no full logits
    - class_path: lit_efficient.ActivationCheckpointing
      init_args: {policy: full}
    - class_path: lit_efficient.MicroBatching
      init_args: {size: 1} # calls your step for each row; remove this entry if it warns that this is not exact
    # To save optimizer state too, which changes the numbers:
    # - class_path: lit_efficient.LeanOptimizer
    #   init_args: {name: adamw_8bit}
