trainer:
  strategy: efficient
  callbacks+: [{class_path: MixtureOfExperts, init_args: {experts: 2, top_k: 1}}]
