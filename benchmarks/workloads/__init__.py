"""What is trained. A workload is a module with `SCALES` and `load(scale)`, listed in `WORKLOADS`."""

from benchmarks.workloads import bert, mlp, ragged_lm, smollm2, starved, vit

WORKLOADS = {"ragged-lm": ragged_lm, "smollm2": smollm2, "bert": bert, "vit": vit, "starved": starved, "mlp": mlp}
