"""What is trained. A workload is a module with `SCALES` and `load(scale)`, listed in `WORKLOADS`."""

from benchmarks.workloads import bert, llama_1b, mlp, narrow_lm, ragged_lm, resnet, smollm2, starved, vit

WORKLOADS = {"ragged-lm": ragged_lm, "smollm2": smollm2, "bert": bert, "vit": vit, "starved": starved, "mlp": mlp}
WORKLOADS |= {"resnet": resnet, "narrow-lm": narrow_lm, "llama-1b": llama_1b}
