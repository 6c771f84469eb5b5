trainer:
  strategy: {class_path: EfficientStrategy, init_args: {memory_limit: 500KiB}}
