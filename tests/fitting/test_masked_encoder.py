"""A boolean mask that attention turns into floats is the largest tensor of a narrow encoder."""

import torch
import torch.nn.functional as F
import transformers as hf

from lit_efficient import EfficientStrategy
from tests.support.memory import MIB, peak_of_fit
from tests.support.models import VOCABULARY, encoded
from tests.support.training import Notes, Task


def test_it_keeps_to_the_limit_in_one_call_of_the_step():
    def step(task, batch):
        calls.append(None)
        states = task.net(batch["input_ids"], batch["attention_mask"]).last_hidden_state
        pooled = (batch["attention_mask"][:, None].float() @ states)[:, 0]
        return F.cross_entropy(pooled @ pooled.T, torch.arange(len(pooled)))

    sizes = {"hidden_size": 16, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.BertConfig(vocab_size=VOCABULARY, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    module, calls, batch = Task(hf.BertModel(config), step), Notes(), encoded(list(range(10, 106, 3)))
    assert peak_of_fit(module, [batch], strategy=EfficientStrategy(memory_limit=3 * MIB)) <= 3 * MIB
    assert len(calls) == 1
