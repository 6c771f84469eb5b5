"""The "smollm2" workload: all weights of a pretrained model, on the docstrings of the ragged LM."""

from dataclasses import replace

import torch
from torch import nn

from benchmarks.workloads import ragged_lm
from benchmarks.workloads.base import Scale
from examples.docstrings import read_docstrings

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCALES = {
    "cpu": replace(
        ragged_lm.SCALES["cpu"],
        longest_row=256,
        batch_size=16,
        steps=1,
    ),
    "gpu": ragged_lm.SCALES["gpu"],
}


class SmolLM2(ragged_lm.RaggedLM):
    def build_model(self) -> nn.Module:
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, use_cache=False).train()

    def describe(self) -> str:
        return f"{NAME}, {self.describe_text()}"


def load(scale: Scale) -> SmolLM2:
    from transformers import AutoTokenizer

    rows = AutoTokenizer.from_pretrained(NAME)(list(read_docstrings()))["input_ids"]
    kept = (row for row in rows if len(row) >= ragged_lm.SHORTEST_ROW and ragged_lm.PADDING not in row)
    return SmolLM2(scale, [row[: scale.longest_row] for row in kept])
