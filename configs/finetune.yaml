# Fine-tunes a pretrained language model on your own text or JSON Lines file.
#   lightning fit --config configs/finetune.yaml --data.path my_examples.jsonl
seed_everything: 0

trainer:
  strategy: efficient
  devices: 1
  max_epochs: 2
  log_every_n_steps: 1
  default_root_dir: runs/finetune

model:
  class_path: examples.finetune.PretrainedLM
  init_args:
    name: HuggingFaceTB/SmolLM2-135M-Instruct # a name on the Hugging Face Hub, or a folder
    learning_rate: 0.00005

data:
  class_path: examples.finetune.TextFileData
  init_args:
    path: examples/finetune/samples/chats.jsonl
    batch_size: 16 # the batch that the optimizer sees
    max_length: 1024
