"""Joining the user's Ray cluster. Nothing here starts a Ray node, and Ray is imported only once it is joined."""

import logging
import os
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec

from megatron_ernie.errors import UserError
from megatron_ernie.rl.pools import Samplers, Workers
from megatron_ernie.rl.sampler import Blueprint
from megatron_ernie.rl.settings import ClusterSettings

CONNECT_SECONDS = 10


def check_cluster(settings: ClusterSettings) -> None:
    """Refuse a cluster that cannot be joined, before anything is trained. Ray itself would try for many minutes."""
    if settings.address is None:
        return
    if not find_spec("ray"):
        raise UserError("rl.cluster.address needs Ray. Install it on every node: pip install 'megatron-ernie[ray]'")
    host, _, port = settings.address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except OSError as error:
        raise UserError(
            f"rl.cluster.address={settings.address} does not answer: {error}. Give the address that "
            "`ray start --head` printed."
        ) from error


def open_cluster(blueprint: Blueprint, say: Callable[[str], None], resources: ExitStack) -> tuple[Samplers, Workers]:
    """Both pools. All that they run on the cluster ends with `resources`, or with this process."""
    settings = blueprint.config.rl.cluster
    assert settings.address, "without HOST:PORT, ray.init would start a node"
    os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "1")  # Of 20 tries to reach the head, each of which is patient.
    import ray

    from megatron_ernie.rl.cluster_samplers import ClusterSamplers
    from megatron_ernie.rl.cluster_workers import ClusterWorkers

    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(settings.address, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        reason = str(error.__cause__ or error).strip().rpartition("\n")[2].rstrip(".")  # It may follow a traceback.
        raise UserError(
            f"rl.cluster.address={settings.address} cannot be joined: {reason}. It must be the head "
            "of a cluster that has this machine as a node, with the same token, Ray and Python."
        ) from error
    finally:
        signal.signal(signal.SIGTERM, handler)  # Ray's own would wait for a step to return to Python.
    resources.callback(ray.shutdown)
    return ClusterSamplers(blueprint, say), ClusterWorkers(blueprint.config.rl)
