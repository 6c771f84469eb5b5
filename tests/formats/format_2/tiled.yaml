data: {init_args: {lengths: [3000]}}
trainer:
  strategy: {class_path: EfficientStrategy, init_args: {memory_limit: 2MiB}}
