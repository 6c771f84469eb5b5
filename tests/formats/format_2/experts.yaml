trainer:
  strategy: efficient
  callbacks+: [{class_path: MixtureOfExperts, init_args: {experts: 3, top_k: 2}}]
