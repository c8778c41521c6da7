"""Which device, dtype and cores to use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from extract.errors import InputError


def pick_device(name: str = "auto") -> torch.device:
    """The named device. With auto, a GPU if there is one: under a launcher, this process's own."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise InputError(f"{name!r} is not a device. Use auto, cpu, cuda or cuda:N.") from error
    if device.type != "cuda":
        return device
    cards = torch.cuda.device_count()
    if (device.index or 0) >= cards:
        raise InputError(f"There is no device {name}: torch sees {cards} GPUs. Use --device cpu or auto.")
    if device.index is None:
        launched = "LOCAL_RANK" in os.environ
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % cards if launched else torch.cuda.current_device())
    return device


def pick_dtype(name: str, device: torch.device) -> str:
    """The named dtype. With auto, bfloat16 on a GPU that has it and else float32; float16 overflows too easily."""
    if name != "auto":
        return name
    return "bfloat16" if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0) else "float32"


def allotted_cores() -> int:
    """The cores that are this process's to use, by its affinity, SLURM's allotment, and its fellow workers."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count()
    cores = min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", cores)))
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


@contextmanager
def within_allotted_cores() -> Iterator[None]:
    """Hold torch and the tokenizer to the allotted cores. Left alone, they count the whole machine's."""
    os.environ.setdefault("RAYON_NUM_THREADS", str(allotted_cores()))
    before = torch.get_num_threads()
    torch.set_num_threads(min(before, allotted_cores()))
    try:
        yield
    finally:
        torch.set_num_threads(before)
