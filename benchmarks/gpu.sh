#!/usr/bin/env bash
# Runs the benchmarks at GPU scale and the tests marked `gpu`, offline, from a checkout that need not be installed.
#   benchmarks/gpu.sh             the stages ragged-lm-bf16, profile and tests, within 8 minutes
#   benchmarks/gpu.sh STAGE ...   those stages, or `all`
#   PYTHON  the interpreter (default: python3)
#   OUT     the folder for logs and results (default: runs/gpu in the checkout)
set -uo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=$(command -v "${PYTHON:-python3}") || { echo "Cannot find ${PYTHON:-python3}. Set PYTHON." >&2; exit 2; }
out=${OUT:-$root/runs/gpu}
[[ $python == /* ]] || python=$PWD/$python
[[ $out == /* ]] || out=$PWD/$out
cd "$root" || exit 2
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1

if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "$python finds no CUDA device. Set PYTHON to an interpreter with a CUDA build of torch," >&2
    echo "or run the benchmarks on the CPU with: python -m benchmarks" >&2
    exit 2
fi
mkdir -p "$out" || exit 2

# A stage that fails or overruns does not cost the others their results, and its log has all that came before.
wanted=" ${*:-ragged-lm-bf16 profile tests} "
failed=()
stage() {
    local name=$1 seconds=$2 start=$SECONDS
    shift 2
    [[ $wanted == *" all "* || $wanted == *" $name "* ]] || return 0
    echo "== $name"
    timeout --signal INT --kill-after 5 "$seconds" "$python" "$@" 2>&1 | tee "$out/$name.log" || failed+=("$name (exit $?)")
    echo "== $name took $((SECONDS - start)) s"
}

stage ragged-lm-bf16 150 -m benchmarks --scale gpu --precision bf16-mixed --json "$out/ragged-lm-bf16.json" \
    --rounds 3 --contenders stock flattened hand-written efficient
stage profile 50 -m benchmarks.profiling --scale gpu --precision bf16-mixed
# Alone, the tests get the time of the two stages above as well.
stage tests $((460 - SECONDS > 60 ? 460 - SECONDS : 460)) -m pytest -v -m gpu -n 12 --tb=short --failures "$out/failures.log"
stage ragged-lm-fp32 150 -m benchmarks --scale gpu --rounds 3 --steps 3 --json "$out/ragged-lm-fp32.json" \
    --contenders stock flattened hand-written efficient
for workload in bert vit mlp; do
    stage $workload 200 -m benchmarks --workload $workload --precision bf16-mixed --json "$out/$workload.json"
done
stage ragged-lm-compiled 500 -m benchmarks --precision bf16-mixed --json "$out/ragged-lm-compiled.json" \
    --contenders flattened hand-compiled:8192 efficient-long
stage caching 300 -m benchmarks.caching --json "$out/caching.json"
stage checkpointing 100 -m benchmarks.checkpointing --fractions 1 --json "$out/checkpointing.json"
stage compiling 200 -m benchmarks.compiling --json "$out/compiling.json"
stage optimizers 240 -m benchmarks.optimizers --processes 12 --json "$out/optimizers.json"
stage experts 120 -m benchmarks.experts --json "$out/experts.json"
stage planning 600 -m benchmarks.planning --rounds 1 --json "$out/planning.json"
stage preloading 90 -m benchmarks.preloading --rounds 2 --json "$out/preloading.json"
stage monitoring 150 -m benchmarks.monitoring --json "$out/monitoring.json"
stage monitor-syncs 60 -m benchmarks.monitoring --steps 4000 --json "$out/monitor-syncs.json"
stage monitor-accuracy 90 -m benchmarks.monitoring --accuracy --json "$out/monitor-accuracy.json"

if ((${#failed[@]})); then
    echo "Failed: ${failed[*]}. Exit 124 means out of time. The logs are in $out." >&2
    exit 1
fi
echo "The results are in $out."
