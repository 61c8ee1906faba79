"""Waits for every node to join Ray, and then has each sum a share of the numbers below a million."""

import os
import sys
import time

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

JOIN_SECONDS = 300


@ray.remote(num_cpus=0)
def sum_share(index, count):
    return os.environ["SKYPILOT_NODE_RANK"], sum(range(index, 1_000_000, count))


def wait_for_nodes(count):
    deadline = time.monotonic() + JOIN_SECONDS
    while len(nodes := [node for node in ray.nodes() if node["Alive"]]) < count:
        if time.monotonic() > deadline:
            sys.exit(f"only {len(nodes)} of {count} nodes have joined")
        time.sleep(1)
    return nodes


def main():
    ray.init(address="auto")
    nodes = wait_for_nodes(int(os.environ["SKYPILOT_NUM_NODES"]))
    tasks = []
    for index, node in enumerate(nodes):
        on_that_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        tasks.append(sum_share.options(scheduling_strategy=on_that_node).remote(index, len(nodes)))
    sums = dict(ray.get(tasks))
    print(f"ranks {' and '.join(sorted(sums))} summed to {sum(sums.values())}")


if __name__ == "__main__":
    main()
