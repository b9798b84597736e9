#!/usr/bin/env bash
# Trains on this project's own manual with 4 ranks, kills the job in the middle of a save, and
# resumes with 3. Then saves every step to a local tier, loses a node with its folder, and goes on
# from the last step with 2 ranks. Run by `./dev demo`.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
work=$(mktemp -d)
nodes=$(mktemp -d -p /dev/shm)
trap 'rm -rf "$work" "$nodes"' EXIT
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

# Trains with one rank on each of the nodes in $1. A node is a folder here, since there is only one
# machine. Leaves out the line that each save logs.
train_on() {
  local node ranks=()
  printf '\n== on the nodes %s: shardkeep_train --local DIR %s ...\n' "$1" "${*:2}"
  for node in $1; do
    ranks+=(: -n 1 shardkeep_train --local "$nodes/$node" "${@:2}" "$root/README.md" "$root"/docs/*.md)
  done
  mpirun --oversubscribe --bind-to none --mca btl self,sm "${ranks[@]:1}" 2>&1 |
    awk '!/^-+$/ && !/saved step .* in the local tier/ && ($1 != "step" || $2 % 10 == 0)'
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

if train_on "a b c" --save-every 1 --durable-every 20 --die-after 233 run 250; then
  echo "The job was meant to die." >&2
  exit 1
fi
printf '\n== The node b is lost, and its folder with it.\n'
rm -r "$nodes/b"
show ls run --local "$nodes/a"
train_on "c a" --save-every 1 --durable-every 20 run 250
show ls run
