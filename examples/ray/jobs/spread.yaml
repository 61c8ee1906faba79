# The head starts Ray and runs the driver. The worker joins and returns; its Ray daemons last until the head is done.
num_nodes: 2
workdir: src
envs:
  RAY_USAGE_STATS_ENABLED: 0
secrets:
  RAY_AUTH_TOKEN: null   # Ray wants one token on all nodes: export SKYOPS_SECRET_RAY_AUTH_TOKEN=$(openssl rand -hex 32)
setup: pip install --quiet -r requirements.txt
run: |
  set -e
  head_ip=$(echo "$SKYPILOT_NODE_IPS" | head -n 1)
  if [ "$SKYPILOT_NODE_RANK" = 0 ]; then
    ray start --head --port 6379
    python driver.py
  else
    sleep 5
    ray start --address "$head_ip:6379"
  fi
