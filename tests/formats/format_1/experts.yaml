trainer:
  callbacks+: [{class_path: MixtureOfExperts, init_args: {experts: 2, top_k: 2}}, {class_path: BatchScaling, init_args: {max_size: 8}}]
