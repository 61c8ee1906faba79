"""Fits a small network to a made-up function on every rank, and saves a checkpoint regularly and on SIGTERM."""

import argparse
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FEATURES, BATCH_SIZE = 16, 64
REPORT_EVERY, SAVE_EVERY = 100, 1000
STEP_SECONDS = 0.02  # the model is tiny, and this leaves time to interrupt it


def batch(step):
    """Each rank has its own data, and a resumed run sees the data that it would have seen."""
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    inputs = torch.randn(BATCH_SIZE, FEATURES, generator=generator)
    return inputs, inputs.sin().sum(dim=1, keepdim=True)


def save(path, step, model, optimizer):
    """The rename keeps the last checkpoint whole if the node goes in the middle of a write."""
    if dist.get_rank() == 0:
        draft = path.with_suffix(".draft")
        torch.save({"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}, draft)
        draft.replace(path)
        print(f"saved step {step}")
    dist.barrier()


def load(path, model, optimizer):
    """Returns the number of steps that are done."""
    if not path.exists():
        return 0
    checkpoint = torch.load(path, map_location="cpu")
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    return checkpoint["step"]


def on_any_rank(condition):
    """Only one node may get a signal, and all ranks must stop after the same step."""
    count = torch.tensor(int(condition))
    dist.all_reduce(count)
    return bool(count)


def train(steps, path):
    """Returns whether it got to the last step."""
    told_to_stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: told_to_stop.set())

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    done = load(path, model, optimizer)
    parallel_model = DistributedDataParallel(model)
    print(f"rank {dist.get_rank()} of {dist.get_world_size()} starts after step {done}")

    for step in range(done + 1, steps + 1):
        inputs, targets = batch(step)
        loss = nn.functional.mse_loss(parallel_model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(STEP_SECONDS)
        if step % REPORT_EVERY == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}")
        stopping = on_any_rank(told_to_stop.is_set())
        if stopping or step % SAVE_EVERY == 0 or step == steps:
            save(path, step, model, optimizer)
        if stopping:
            return step == steps
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--checkpoint", type=Path, required=True)
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    finished = train(arguments.steps, arguments.checkpoint)
    dist.destroy_process_group()
    if not finished:
        sys.exit(128 + signal.SIGTERM)


if __name__ == "__main__":
    main()
