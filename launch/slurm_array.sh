#!/usr/bin/env bash
# A table or sweep as a Slurm array: a task for each model, then one that writes the table.
#     launch/slurm_array.sh --mode=table --table=anf1 --seeds=0,1,2
# Slurm's own variables, such as SBATCH_PARTITION and SBATCH_TIMELIMIT, apply.
set -euo pipefail
export EXTRAS=${EXTRAS-cuda}
source "$(dirname "$0")/environment.sh"
plan=$(python -m anf_jax.main "$@" --plan)
echo "$plan"
jobs=$(sed -n 's/^Plan for .*: \([0-9]*\) jobs$/\1/p' <<<"$plan")

script='#!/usr/bin/env bash
task=${SLURM_ARRAY_TASK_ID:+--job=$SLURM_ARRAY_TASK_ID}
exec python -m anf_jax.main "$@" "${task:---plan}"'
array=$(sbatch --parsable --array="0-$((jobs - 1))" --gpus=1 --cpus-per-task=8 --requeue \
    --signal=B:TERM@120 /dev/stdin "$@" <<<"$script")
sbatch --dependency="afterany:${array%%;*}" /dev/stdin "$@" <<<"$script"
