#!/usr/bin/env bash
# Make one of the papers' tables: launch/table.sh anf3 [flags]. docs/tables.md has the names and flags.
set -euo pipefail
exec "$(dirname "$0")/run.sh" --mode=table --table="${1:?Name a table, such as anf3.}" "${@:2}"
