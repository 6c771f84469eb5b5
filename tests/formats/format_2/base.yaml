seed_everything: 0
model: {class_path: stored.Model}
data: {class_path: stored.Data}
trainer:
  accelerator: cpu
  max_epochs: 1
  enable_progress_bar: false
  enable_model_summary: false
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {dirpath: saved, save_last: true, enable_version_counter: false}
