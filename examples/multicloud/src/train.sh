# shellcheck shell=bash
# Stands for training: each rank counts to STEPS, and goes on from its checkpoint after a preemption.
set -eu
mkdir -p "$1"
checkpoint=$1/rank-$SKYPILOT_NODE_RANK
# shellcheck disable=SC2012 # this script names these files itself
step=$(ls "$1" | sed -n "s/^rank-$SKYPILOT_NODE_RANK-step-//p" | sort -n | tail -1)
echo "rank $SKYPILOT_NODE_RANK of $SKYPILOT_NUM_NODES starts at step ${step:=0}"
while [ "$step" -lt "$STEPS" ]; do
  sleep 1
  step=$((step + 1))
  echo "$step" >"$checkpoint-step-$step"
done
echo "rank $SKYPILOT_NODE_RANK is done"
