trainer:
  strategy: efficient
  callbacks+: [{class_path: LoRA, init_args: {rank: 2, also_train: head}}]
