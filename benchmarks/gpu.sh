#!/usr/bin/env bash
# Runs the benchmarks at GPU scale and the tests marked `gpu`, offline, from a checkout that need not be installed.
#   benchmarks/gpu.sh             the stages ragged-lm-bf16, profile and tests, within 8 minutes
#   benchmarks/gpu.sh STAGE ...   those stages, or `all`
#   PYTHON  the interpreter (default: python3)
#   SMALL   if set, runs the stages at a tiny size, on the CPU if there is no CUDA device, to try the benchmarks
#   OUT     the folder for logs and results (default: runs/gpu in the checkout)
set -uo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=$(command -v "${PYTHON:-python3}") || { echo "Cannot find ${PYTHON:-python3}. Set PYTHON." >&2; exit 2; }
out=${OUT:-$root/runs/gpu}
[[ $python == /* ]] || python=$PWD/$python
[[ $out == /* ]] || out=$PWD/$out
cd "$root" || exit 2
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1

if "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    device=cuda precision=bf16-mixed peer=flash
elif [[ -n ${SMALL:-} ]]; then
    device=cpu precision=32-true peer=flattened # the kernels of `flash` need CUDA
else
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

# What differs at the tiny size. Of an option that is given twice, the last counts.
small() { [[ -z ${SMALL:-} ]] || printf "%s " "$@"; }
tiny="--device $device $(small --scale tiny)"
compare() {
    local name=$1 seconds=$2 workload=$3
    shift 3
    stage "$name" "$seconds" -m benchmarks --workload "$workload" --precision $precision --json "$out/$name.json" \
        $tiny "$@" $(small --rounds 1 --steps 1)
}
benchmark() {
    local name=$1 seconds=$2 module=$3
    shift 3
    stage "$name" "$seconds" -m "benchmarks.$module" --json "$out/$name.json" "$@"
}
rows() { [[ -z ${SMALL:-} ]] && echo "$1" || echo 8; }

compare ragged-lm-bf16 150 ragged-lm --rounds 3 --contenders "$peer:$(rows 64)" stock hand-written efficient
stage profile 50 -m benchmarks.profiling --scale gpu --precision $precision $(small --scale tiny)
# Alone, the tests get the time of the two stages above as well.
stage tests $((460 - SECONDS > 60 ? 460 - SECONDS : 460)) -m pytest -v -m gpu -n 12 --tb=short \
    --failures="$out/failures.log" tests $(small -n 0 -q)
compare ragged-lm-compiled 580 ragged-lm \
    --contenders "$peer:$(rows 64)" "$peer-compiled:$(rows 64)" hand-compiled:8192 efficient-long
# Each contender holds 16 GiB, so only two at a time.
compare llama-1b 580 llama-1b --contenders "$peer:$(rows 88)" efficient-long
compare llama-1b-peers 580 llama-1b --contenders "$peer-compiled:$(rows 88)" hand-compiled:8192
compare bert 400 bert --contenders stock "stock-tuned:$(rows 64)" hand-compiled:16384 efficient-long
compare vit 400 vit --contenders stock "stock-tuned:$(rows 256)" hand-compiled:256 efficient-long
compare resnet 580 resnet --contenders stock "stock-tuned:$(rows 128)" efficient-long
compare mlp 200 mlp
# The kernels of `flash` take no 32 bits.
compare ragged-lm-fp32 150 ragged-lm --precision 32-true --rounds 3 --steps 3 --contenders flattened stock hand-written efficient
benchmark longest-row 580 caching --parts tokens --limit 24 $tiny $(small --limit 0.002)
benchmark largest-model 580 capacity $tiny
[[ $device == cpu ]] || benchmark offloading 580 offloading --parts speed $tiny
benchmark host-update 60 offloading --parts update $tiny
benchmark qlora-row 580 offloading --parts row $tiny
benchmark estimating 580 estimating $tiny $(small --workloads ragged-lm)
benchmark caching 300 caching $tiny
benchmark checkpointing 100 checkpointing --fractions 1 $tiny
benchmark compiling 200 compiling $tiny
benchmark optimizers 240 optimizers --processes 12 $(small --tiny --seeds 1 --processes 1)
benchmark experts 120 experts $(small --tiny --seeds 1)
benchmark planning 600 planning --rounds 1 $tiny
benchmark reported-gain 400 reported_gain --precision $precision $(small --tiny --rounds 1 --only bert compiled)
benchmark preloading 90 preloading --rounds 2 $(small --batches 8 --rounds 1)
benchmark monitoring 150 monitoring $tiny
benchmark monitor-syncs 60 monitoring --steps 4000 $tiny $(small --steps 100)
benchmark monitor-accuracy 90 monitoring --accuracy $tiny

if ((${#failed[@]})); then
    echo "Failed: ${failed[*]}. Exit 124 means out of time. The logs are in $out." >&2
    exit 1
fi
echo "The results are in $out."
