#!/usr/bin/env bash
# Everything to do on a new GPU, most valuable first, within 25 minutes once it is installed.
#     launch/first_gpu.sh OUTPUT_DIRECTORY [flags for the runs, such as --config.train.epochs=1]
# DATA is CIFAR-10's path, PARTS selects parts, and INSTALL=no uses the environment that is active.
# A part that fails or reaches its timeout does not stop the others. The same command resumes it.
set -uo pipefail
launch=$(cd "$(dirname "$0")" && pwd)
mkdir -p "${1:?Name an output directory for the results.}"
output_directory=$(cd "$1" && pwd)
shift
run_flags=(--config.data.source="${DATA:=cifar10}" "$@")
read -ra test_flags <<<"${TEST_FLAGS:--m gpu --maxprocesses=8}"
read -ra benchmark_flags <<<"${BENCHMARK_FLAGS:-}"
export BENCHMARK=gpu_targets VENV=${VENV:-$launch/../.venv-benchmarks}
export REQUIREMENTS=$launch/../benchmarks/requirements.txt
(source "$launch/environment.sh") || exit # Install first, outside every timeout.
exit_status=0

# Prefix each line with the seconds since the part began.
add_timestamps() {
    local start=$SECONDS line
    while IFS= read -r line; do
        printf '%4d s  %s\n' $((SECONDS - start)) "$line"
    done
}

run_part() {
    local name=$1 timeout_seconds=$2
    shift 2
    [[ " ${PARTS:-$name} " == *" $name "* && ! -e $output_directory/$name.done ]] || return 0
    echo "== $name"
    if PYTHONUNBUFFERED=1 timeout --kill-after=5 "$timeout_seconds" "$@" 2>&1 |
        add_timestamps | tee -a "$output_directory/$name.log"; then
        touch "$output_directory/$name.done"
    else
        echo "== $name failed, or reached its timeout of $timeout_seconds s" >&2
        exit_status=1
    fi
}

run_experiment() {
    local config=$1 timeout_seconds=$2
    shift 2
    run_part "$config" "$timeout_seconds" "$launch/run.sh" --config="$config" \
        --workdir="$output_directory/$config" "$@" "${run_flags[@]}"
}

run_part tests 100 env XLA_PYTHON_CLIENT_PREALLOCATE=false "$launch/test.sh" "${test_flags[@]}"

# The attack rows need a robust ResNet-18, which a short recipe trains.
robust=$output_directory/robust_resnet18
run_part robust_resnet18 80 "$launch/run.sh" --config=resnet18_sat:short --workdir="$robust" \
    --config.train.epochs=10 --config.data.validation_samples=0 --config.eval.attacks=clean \
    --config.analysis.after_training= "${run_flags[@]}"
run_part export 20 "$launch/run.sh" --mode=export --workdir="$robust" --output="$robust.safetensors"
[ -e "$robust.safetensors" ] && benchmark_flags+=(--robust-weights "$robust.safetensors")
run_part speed 300 "$launch/benchmark.sh" --data "$DATA" "${benchmark_flags[@]}"

# The timestamp of the line "Epoch 200/200" in the first log is the row for the paper's training.
run_experiment resnet20_anf 300
run_experiment resnet20_baseline 160

# A tenth of the masking paper's 120 epochs, and of the ANF paper's 200.
masking=(--config.train.epochs=12 --config.train.dtype=bfloat16 --config.eval.checkpoint=best)
masking+=(--config.eval.attacks=fast,paper-pgd20 --config.eval.samples=1000)
masking+=(--config.analysis.after_training=)
run_experiment resnet18_sat 120 "${masking[@]}"
run_experiment resnet18_lm_cca 180 "${masking[@]}"
efficientnet=(--config.train.epochs=20 --config.eval.attacks=fast --config.analysis.after_training=)
run_experiment efficientnet_b0_anf 90 "${efficientnet[@]}"
run_experiment efficientnet_b0_baseline 90 "${efficientnet[@]}"

run_part report 15 "$launch/run.sh" --mode=report --workdir="$output_directory"
rm -f "$output_directory/report.done" # A later run may add results.
exit $exit_status
