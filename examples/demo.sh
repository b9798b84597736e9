#!/usr/bin/env bash
# Trains on this project's own manual with 4 ranks, stops, and resumes with 3. Run by `./dev demo`.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# Shows every twentieth step, and the steps on both sides of the restart.
train() {
  printf '\n== mpirun -n %s shardkeep_train checkpoint %s README.md docs/*.md\n' "$1" "$2"
  mpirun --oversubscribe --bind-to none --mca btl self,sm -n "$1" \
    shardkeep_train checkpoint "$2" "$root/README.md" "$root"/docs/*.md |
    awk '$1 != "step" || $2 == 1 || $2 % 20 == 0 || ($2 > 97 && $2 < 104)'
}

show() {
  printf '\n== shardkeep %s\n' "$*"
  shardkeep "$@"
}

train 4 100
show inspect checkpoint --map model.tokens.weight
train 3 200
show inspect checkpoint --map model.tokens.weight
show verify checkpoint
