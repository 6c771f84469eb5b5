# The cure for a step that waits for data. It goes on top of any config:
#   lightning compare --config configs/digits.yaml configs/preloading.yaml
trainer:
  callbacks+:
    - class_path: lit_efficient.DataPreloading
