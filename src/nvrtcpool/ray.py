"""A pool whose workers are the CPUs of a Ray cluster."""

import socket
from collections.abc import Mapping, Sequence
from functools import partial

try:
    import ray
    from ray.util.client import ray as client
except ImportError as error:
    raise ImportError("compiling on Ray needs the extra: pip install 'nvrtcpool[ray]'") from error

from ._base.errors import WorkerStartError
from ._model.job import AnyOptions, StrPath
from ._pool.base import BasePool
from ._pool.config import FallbackOptions, PoolConfig
from ._pool.features import PackMatch
from ._ray.cluster import Cluster

__all__ = ["RayPool"]


class RayPool(BasePool):
    """Has `Pool`'s compile, submit, acompile, map, pack, stats and close, and takes its arguments.

    Args:
        address: As for `ray.init`. By default, the instance that is already connected, or else a new local one.
        workers: The most CPUs to reserve on each node. By default, all.
        nvrtc: The library here, which every node must match. A node uses the same path if it has it.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        workers: int | None = None,
        arch: str | int | None = None,
        options: AnyOptions = (),
        include_dirs: Sequence[StrPath] = (),
        headers: Mapping[str, str | bytes] | None = None,
        timeout: float | None = 300,
        memory_limit: int | str | None = "auto",
        cache: bool | StrPath = True,
        cache_key: str = "cuda",
        accelerate: bool = True,
        nvrtc: StrPath | None = None,
        std_headers: bool = False,
        fallbacks: FallbackOptions = (),
        packs: Sequence[StrPath] = (),
        pack_match: PackMatch = "exact",
    ) -> None:
        config = PoolConfig(
            *(workers, arch, options, include_dirs, headers, timeout, memory_limit),
            *(cache, cache_key, accelerate, nvrtc, std_headers, fallbacks, packs),
            pack_match=pack_match,
        )
        config.require_nvrtc("a RayPool cannot be made")
        super().__init__(config, partial(Cluster, config))
        _connect(address)


def _connect(address: str | None) -> None:
    if client.is_connected():  # through ray://, which hides the cluster's own address
        connected = f"ray://{client.get_context().client_worker._conn_str}"
        if address not in (None, "auto", "local", connected):
            raise WorkerStartError(f"this process is connected to Ray at {connected}, so it cannot use {address}")
        return
    if ray.is_initialized():
        connected = ray.get_runtime_context().gcs_address
        if address not in (None, "auto", "local") and not _leads_to(address, connected):
            raise WorkerStartError(f"this process is connected to Ray at {connected}, so it cannot use {address}")
        return
    try:
        if address in (None, "local"):
            ray.init(address="local", include_dashboard=False, log_to_driver=False)
        else:
            ray.init(address=address, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise WorkerStartError(f"cannot connect to Ray at {address or 'a local instance'}: {error}") from error


def _leads_to(address: str, connected: str) -> bool:
    """Whether `address`, which may give a host by name, is the numeric one that Ray reports."""
    (host, _, port), (connected_host, _, connected_port) = address.rpartition(":"), connected.rpartition(":")
    try:
        hosts = {found[4][0] for found in socket.getaddrinfo(host.strip("[]"), None)}
    except (OSError, UnicodeError):
        return False
    if hosts & {"127.0.0.1", "::1"}:  # Ray swaps these for an address that other machines can reach
        hosts.add(ray.util.get_node_ip_address())
    return port == connected_port and connected_host.strip("[]") in hosts
