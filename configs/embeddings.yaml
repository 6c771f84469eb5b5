# Trains text embeddings with 255 in-batch negatives, in a fraction of the memory that such a batch takes.
#   lightning fit --config configs/embeddings.yaml
seed_everything: 0

trainer:
  strategy:
    class_path: lit_efficient.EfficientStrategy
    init_args:
      memory_limit: 800MiB
  devices: 1
  max_epochs: 1
  log_every_n_steps: 1
  default_root_dir: runs/embeddings

model:
  class_path: examples.embeddings.TextEncoder
  init_args:
    name: sentence-transformers/all-MiniLM-L6-v2 # a name on the Hugging Face Hub, or a folder

data:
  class_path: examples.embeddings.DocstringPairs
  init_args:
    batch_size: 256 # each query is told from this many passages
