trainer:
  callbacks+: [{class_path: LoRA, init_args: {rank: 2}}, {class_path: MicroBatching}]
