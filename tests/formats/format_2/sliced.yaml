model: {class_path: stored.Contrastive}
data: {class_path: stored.Images}
trainer:
  strategy: {class_path: EfficientStrategy, init_args: {memory_limit: 2.2MiB}}
