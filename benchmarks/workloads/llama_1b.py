"""The "llama-1b" workload: the ragged LM with 1.07 billion parameters, and about 16,000 real tokens a step."""

from dataclasses import replace

from benchmarks.workloads import ragged_lm

load = ragged_lm.load
_SIZES = {"width": 2048, "mlp_width": 8192, "layers": 16, "heads": 32, "kv_heads": 8, "batch_size": 176}
SCALES = {
    "tiny": ragged_lm.SCALES["tiny"],
    "gpu": replace(ragged_lm.SCALES["gpu"], **_SIZES, rounds=3, steps=4, contenders=("flattened:88", "efficient-long")),
}
