#!/usr/bin/env bash
# Time anf_jax against PyTorch: launch/benchmark.sh quick. docs/speed.md has the other subsets.
# It has an environment of its own, with the peers. BENCHMARK names another module of benchmarks/.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
export VENV=${BENCHMARK_VENV:-$here/../.venv-benchmarks} REQUIREMENTS=$here/../benchmarks/requirements.txt
source "$here/environment.sh"
cd "$root"
exec python -m "benchmarks.${BENCHMARK:-speed}" "$@"
