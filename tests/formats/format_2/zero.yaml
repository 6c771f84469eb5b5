trainer:
  precision: bf16-true
  strategy: {class_path: ZeroStrategy, init_args: {stage: 1, engine: deepspeed}}
