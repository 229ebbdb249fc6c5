#!/usr/bin/env bash
# One job on many GPUs, one task for each. From the repository's root, with run.sh's flags:
#     sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 launch/slurm.sh --config=...
# A task may also have several GPUs. Install first: EXTRAS=cuda launch/run.sh --version
# Two minutes before the time limit it gets SIGTERM and saves. The same command resumes.
#SBATCH --job-name=anf_jax
#SBATCH --cpus-per-task=8
#SBATCH --signal=TERM@120
#SBATCH --requeue
set -euo pipefail
export EXTRAS=${EXTRAS-cuda}
source "$SLURM_SUBMIT_DIR/launch/environment.sh"
exec srun --kill-on-bad-exit=0 --cpus-per-task="${SLURM_CPUS_PER_TASK:-8}" \
    python -m anf_jax.main "$@" --coordinator=auto
