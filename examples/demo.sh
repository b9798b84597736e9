#!/usr/bin/env bash
# Trains on this project's own manual with 4 ranks, kills the job in the middle of a save, and
# resumes with 3. Run by `./dev demo`.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# Shows every twentieth step, and what Shardkeep and mpirun have to say.
train() {
  local ranks=$1
  shift
  printf '\n== mpirun -n %s shardkeep_train %s README.md docs/*.md\n' "$ranks" "$*"
  mpirun --oversubscribe --bind-to none --mca btl self,sm -n "$ranks" \
    shardkeep_train "$@" "$root/README.md" "$root"/docs/*.md 2>&1 |
    awk '!/^-+$/ && ($1 != "step" || $2 == 1 || $2 % 20 == 0)'
}

show() {
  printf '\n== shardkeep %s\n' "$*"
  shardkeep "$@"
}

if train 4 --save-every 40 --die-saving 120 run 200; then
  echo "The job was meant to die." >&2
  exit 1
fi
show ls run
show inspect run --map model.tokens.weight
train 3 --save-every 40 run 200
show ls run
show inspect run --map model.tokens.weight
show verify run
