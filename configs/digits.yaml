# Trains a small image classifier whose augmentation starves it, and ends with the monitor's advice.
#   lightning fit --config configs/digits.yaml
seed_everything: 0

trainer:
  devices: 1
  max_epochs: 5
  log_every_n_steps: 15
  default_root_dir: runs/digits
  callbacks:
    - class_path: lit_efficient.EfficiencyMonitor

model:
  class_path: examples.digits.DigitClassifier

data:
  class_path: examples.digits.DigitsData
  init_args:
    batch_size: 32
