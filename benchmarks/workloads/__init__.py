"""What is trained. A workload is a module with `SCALES` and `load(scale)`, listed in `WORKLOADS`."""

from benchmarks.workloads import ragged_lm

WORKLOADS = {"ragged-lm": ragged_lm}
