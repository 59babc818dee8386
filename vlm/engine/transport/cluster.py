"""Joins a Ray cluster, and decides how the ranks of one model are spread over its nodes."""

import importlib.util
import logging
import os
import socket
from dataclasses import dataclass

from vlm.config import EngineConfig
from vlm.errors import LoadError


def require_ray() -> None:
    """Raise LoadError if Ray is not installed."""
    if not importlib.util.find_spec("ray"):
        raise LoadError("this needs Ray: pip install 'ray[data,serve]'")


def join(address: str) -> None:
    """Connect this process to a running cluster, unless it is connected already."""
    require_ray()
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    if ray.is_initialized():
        return
    try:
        if address != "auto":  # Ray itself would try for many minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:  # Ray raises Exception itself
        raise LoadError(f"cannot join Ray at {address}: {' '.join(str(error).split())}") from None


@dataclass(frozen=True)
class Nodes:
    """The living nodes of the cluster, as one model sees them."""

    resource: str  # what a rank takes one of: "GPU", or where it runs on no GPU, "CPU"
    sizes: tuple[int, ...]  # how many each node has, if it has any
    ranks: int  # of the model

    @staticmethod
    def of(config: EngineConfig) -> "Nodes":
        """Ask Ray."""
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        any_gpu = any(node.get("GPU") for node in nodes)
        kind = "GPU" if config.device == "cuda" or (any_gpu and config.device == "auto") else "CPU"
        sizes = (int(node.get(kind, 0)) for node in nodes)
        return Nodes(kind, tuple(filter(None, sizes)), config.layout.ranks)

    @property
    def spanned(self) -> bool:
        """Whether the model needs several nodes. Ranks share a lone node's CPUs, however few."""
        return len(self.sizes) > 1 and self.ranks > max(self.sizes)

    def copies(self, together: int) -> int:
        """Return how many copies of the model fit, if its ranks are placed so many at a time."""
        return sum(size // together for size in self.sizes) // (self.ranks // together)

    @property
    def together(self) -> int:
        """The most ranks that can be placed at a time, each such run on one node. 0 if none fit."""
        runs = (n for n in range(self.ranks, 0, -1) if self.ranks % n == 0)
        return next((n for n in runs if self.copies(n)), 0)
