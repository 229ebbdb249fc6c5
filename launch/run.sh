#!/usr/bin/env bash
# Run anf_jax with these flags, in an environment of its own.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
exec python -m anf_jax.main "$@"
