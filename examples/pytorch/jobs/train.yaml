# Two nodes train one model with DistributedDataParallel. Interrupt either node, or run `skyops cancel train` and then
# `skyops retry train`, and the training goes on from its checkpoint.
num_nodes: 2
workdir: src
volumes:
  ~/checkpoints: checkpoints
grace_period: 1m
envs:
  STEPS: 3000
setup: pip install --quiet -r requirements.txt
run: |
  head_ip=$(echo "$SKYPILOT_NODE_IPS" | head -n 1)
  torchrun --nnodes "$SKYPILOT_NUM_NODES" --nproc-per-node 1 \
    --rdzv-backend c10d --rdzv-endpoint "$head_ip:29500" --rdzv-id "$SKYPILOT_TASK_ID" \
    train.py --steps "$STEPS" --checkpoint ~/checkpoints/"$SKYPILOT_TASK_ID".pt
