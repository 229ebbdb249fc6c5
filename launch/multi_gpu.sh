#!/usr/bin/env bash
# One process for each visible GPU, so that each decodes its own images. Takes run.sh's flags.
# PROCESSES overrides their number, and PORT the port on which they meet.
set -euo pipefail
export EXTRAS=${EXTRAS-cuda}
source "$(dirname "$0")/environment.sh"
# JAX numbers the visible GPUs from 0, whichever those are.
IFS=, read -ra visible <<<"${CUDA_VISIBLE_DEVICES-$(nvidia-smi --list-gpus | sed 's/.*/gpu/' | paste -sd,)}"
processes=${PROCESSES:-${#visible[@]}}
if [ "$processes" = 0 ]; then
    echo "No GPU is visible. Check CUDA_VISIBLE_DEVICES, or use launch/run.sh." >&2
    exit 2
fi

pids=()
for ((process = 0; process < processes; process++)); do
    JAX_LOCAL_DEVICE_IDS=$process python -m anf_jax.main "$@" \
        --coordinator="127.0.0.1:${PORT:-12355}" --processes="$processes" --process="$process" &
    pids+=($!)
done
trap 'kill -TERM "${pids[@]}" 2>/dev/null; wait; exit 143' TERM INT
status=0
for pid in "${pids[@]}"; do
    wait "$pid" || status=$?
done
exit "$status"
