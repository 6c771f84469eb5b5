"""The "narrow-lm" workload: a Llama so narrow and deep that, as on a GPU, calls cost more than their arithmetic."""

from dataclasses import replace

from benchmarks.workloads import ragged_lm

load = ragged_lm.load
_SIZES = {
    "vocabulary": 512,
    "width": 32,
    "mlp_width": 88,
    "heads": 2,
    "kv_heads": 1,
    "longest_row": 128,
    "batch_size": 8,
}
SCALES = {
    "tiny": replace(ragged_lm.SCALES["tiny"], batch_size=8),
    "cpu": replace(
        ragged_lm.SCALES["cpu"], **_SIZES, layers=32, rounds=15, steps=5, contenders=("flattened:8", "efficient")
    ),
}
