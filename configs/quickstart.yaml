# Trains a small GPT on the standard library's docstrings. Nothing is downloaded.
#   lightning fit --config configs/quickstart.yaml
seed_everything: 0

trainer:
  strategy: efficient # `auto` trains the plain way
  devices: 1
  max_epochs: 2
  val_check_interval: 0.25
  log_every_n_steps: 10
  default_root_dir: runs/quickstart
  callbacks:
    - class_path: lit_efficient.EfficiencyMonitor # ends the run with where time and memory went
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        monitor: val_loss
        filename: "{step}-{val_loss:.2f}"
        save_last: true

model:
  class_path: examples.quickstart.SmallGPT
  init_args:
    width: 128
    layers: 3
    learning_rate: 0.003

data:
  class_path: examples.quickstart.DocstringData
  init_args:
    batch_size: 32 # the batch that the optimizer sees
