#!/usr/bin/env bash
# Run the tests in an environment of their own. Arguments go to pytest: -m '' adds the slow ones.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
cd "$root"
exec python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal -m "not slow" "$@"
