# Freezes the model and trains low-rank adapters. It goes on top of any config:
#   lightning fit --config configs/finetune.yaml --config configs/lora.yaml --model.learning_rate 0.001
# Adapters want about ten times the learning rate of full fine-tuning.
trainer:
  callbacks+:
    - class_path: lit_efficient.LoRA
      init_args:
        rank: 8
        alpha: 16
        quantize: nf4 # QLoRA: frozen linear layers take 4 bits a weight; `int8` takes 8, `null` keeps them as they are
        targets: null # every linear layer in the blocks; or names, such as [q_proj, v_proj]
        also_train: null # layers to train in full, such as a new head: [classifier]
