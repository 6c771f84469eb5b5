trainer:
  precision: bf16-true
  callbacks+: [{class_path: LeanOptimizer, init_args: {name: adamw_bf16, options: {lr: 0.03}}}]
