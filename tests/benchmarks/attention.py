"""ATTN_QAT_TRAIN against SDPA, in the same run: python -m tests.benchmarks.attention

On an NVIDIA GPU it times the Triton kernel at the real model's sizes. On a CPU it times the PyTorch version.
"""

import argparse
import time
from functools import partial

import torch

from workflows.runtime import attention

# Queries, keys, heads, head size.
GPU_SHAPES = [(4096, 4096, 28, 64), (47_616, 512, 28, 64), (47_616, 47_616, 28, 64)]
CPU_SHAPES = [(484, 484, 4, 32), (2048, 2048, 4, 64)]


def best_seconds(jobs, rounds, cuda=False):
    """Each job's fastest time, taking turns after a warm-up. On a CPU it is one thread's processor time."""

    def now():
        if cuda:
            torch.cuda.synchronize()
        return time.perf_counter() if cuda else time.process_time()

    times = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            start = now()
            job()
            times[name].append(now() - start)
    return {name: min(seconds[1:]) for name, seconds in times.items()}


def sample(attend, q, k, v):
    with torch.no_grad():
        return attend(q, k, v)


def train(attend, q, k, v):
    return torch.autograd.grad(attend(q, k, v), (q, k, v), q.detach())


def peak_mib(job):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    job()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    cuda = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if cuda else ("cpu", torch.float32)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    resolve = partial(attention.resolve, training=True, device=device, dtype=dtype)
    print(torch.cuda.get_device_name() if cuda else "No GPU: the Triton kernel is not timed. One CPU thread.", dtype)
    print("ATTN_QAT_TRAIN:", resolve("ATTN_QAT_TRAIN", head_dim=64).reason)
    for queries, keys, heads, dim in GPU_SHAPES if cuda else CPU_SHAPES:
        tensors = [
            torch.randn(1, tokens, heads, dim, device=device, dtype=dtype, requires_grad=True)
            for tokens in (queries, keys, keys)
        ]
        sdpa, quantised = (resolve(name, head_dim=dim).attend for name in ("TORCH_SDPA", "ATTN_QAT_TRAIN"))
        exact = sample(sdpa, *tensors).float()
        error = (sample(quantised, *tensors) - exact).norm() / exact.norm()
        print(f"\n{queries} queries, {keys} keys, {heads} heads of {dim}: the output is {error:.1%} from SDPA's")
        for label, work in (("forward", sample), ("forward and backward", train)):
            jobs = {"SDPA": partial(work, sdpa, *tensors), "QAT": partial(work, quantised, *tensors)}
            seconds = best_seconds(jobs, rounds, cuda)
            times = "  ".join(f"{name} {1e3 * value:8.1f} ms" for name, value in seconds.items())
            memory = "".join(f"  {name} {peak_mib(job):.0f} MiB" for name, job in jobs.items()) if cuda else ""
            print(f"  {label:22}{times}  {seconds['QAT'] / seconds['SDPA']:.2f}x{memory}")


if __name__ == "__main__":
    main()
