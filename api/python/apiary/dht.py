"""DHT: a peer of a hivemind swarm, with store and get."""

import contextlib
import logging
import os
import time
import weakref
from collections.abc import Iterable
from numbers import Integral
from typing import Any, Literal, NamedTuple

from apiary._handles import Handle, Task
from apiary._library import (
    INSTANT_S,
    ApiaryError,
    Bytes,
    Error,
    PeerInfo,
    PeerOptions,
    Status,
    c_text,
    is_zero,
    library,
    refuse_zeros,
    text,
)
from apiary._packing import pack, unpack

logger = logging.getLogger("apiary")
IO_THREADS_MAX = 256
Addresses = str | Iterable[object] | None


class ValueWithExpiration(NamedTuple):
    value: Any
    expiration_time: float


def get_dht_time() -> float:
    """Returns the time that expiration times are compared with, which is Unix time."""
    return time.time()


def _address_list(addresses: Addresses) -> str:
    return addresses if isinstance(addresses, str) else " ".join(map(str, addresses or ()))


def _path(name: str, path: object) -> str | bytes | None:
    """An empty list of allowed peers, say, must not pass for no restriction."""
    if path is None:
        return None
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"{name} is the path of a file or None, and not {path!r}")
    if not os.fspath(path):
        raise ValueError(f"{name} is empty; pass None for no file")
    return os.fspath(path)


def _key(key: str) -> bytes:
    if not isinstance(key, str):
        raise TypeError(f"a key is a str, and not a {type(key).__name__}")
    return c_text(key)


def _io_threads(count: object) -> int | None:
    if count == "auto":
        return None
    if isinstance(count, bool) or not isinstance(count, Integral) or not 1 <= int(count) <= IO_THREADS_MAX:
        raise ValueError(f"io_threads is 'auto' or an int from 1 to {IO_THREADS_MAX}, and not {count!r}")
    return int(count)


def check_start(start: bool) -> None:
    if not start:
        raise ValueError("start=False is not supported: it starts as it is created")


class DHT:
    """Joins the swarm of `initial_peers`, or without any starts one. It listens on loopback unless told otherwise."""

    def __init__(
        self,
        initial_peers: Addresses = None,
        *,
        start: bool = True,
        host_maddrs: Addresses = None,
        announce_maddrs: Addresses = None,
        identity_path: str | os.PathLike[str] | None = None,
        client_mode: bool = False,
        sign_records: bool = False,
        security: Literal["noise", "none"] = "noise",
        join_timeout: float | None = None,
        wait_timeout: float | None = None,
        allow_peers: str | os.PathLike[str] | None = None,
        max_queued_bytes: int | None = None,
        io_threads: int | Literal["auto"] = "auto",
    ) -> None:
        check_start(start)
        if security not in ("noise", "none"):
            raise ValueError(f"security is 'noise' or 'none', and not {security!r}")
        refuse_zeros(wait_timeout=wait_timeout, max_queued_bytes=max_queued_bytes)
        options = PeerOptions(
            initial_peers=_address_list(initial_peers),
            host_maddrs=_address_list(host_maddrs),
            announce_maddrs=_address_list(announce_maddrs),
            identity_path=_path("identity_path", identity_path),
            client_mode=client_mode,
            allow_plaintext=security == "none",
            signs_records=sign_records,
            join_timeout_s=INSTANT_S if is_zero(join_timeout) else join_timeout,
            wait_timeout_s=wait_timeout,
            allow_peers=_path("allow_peers", allow_peers),
            max_queued_bytes=max_queued_bytes,
            io_threads=_io_threads(io_threads),
        )
        error = Error()
        pointer = library.apiary_peer_start(options, error)
        if not pointer:
            raise ApiaryError(str(error))
        self._handle = Handle(pointer, library.apiary_peer_stop)
        weakref.finalize(self, self._handle.close)
        try:
            self._join()
        except BaseException:
            self.shutdown()
            raise

    def _join(self) -> None:
        task = Task(self._handle.call(library.apiary_join))
        if task.wait() != Status.DONE:
            raise ApiaryError(f"cannot join the swarm: {task.message}")
        if task.message:
            logger.warning("%s", task.message)
        info = PeerInfo()
        self._handle.call(library.apiary_peer_describe, info)
        self.peer_id: str = text(info.id)
        self.client_mode: bool = info.is_client
        self.io_threads: int = info.io_threads
        # With sign_records, only this peer can write an entry whose subkey is bytes that contain this tag.
        self.local_public_key: bytes = info.owner
        self._addresses = text(info.addresses).split()

    def get_visible_maddrs(self) -> list[str]:
        """Returns this peer's present addresses, which other peers can pass as their initial_peers."""
        # A peer that is shut down keeps its last ones, and so does a forked child.
        if os.getpid() != self._handle.process:
            return list(self._addresses)
        with contextlib.suppress(ApiaryError), self._handle.lock:
            info = PeerInfo()
            self._handle.call(library.apiary_peer_describe, info)
            self._addresses = text(info.addresses).split()
        return list(self._addresses)

    def store(self, key: str, value: object, expiration_time: float, subkey: object = None) -> bool:
        """Stores the value until `expiration_time`. Returns False, and logs the reason, if the swarm refused it."""
        packed_subkey = b"" if subkey is None else pack(subkey)
        task = Task(
            self._handle.call(
                library.apiary_store, _key(key), Bytes.of(packed_subkey), Bytes.of(pack(value)), float(expiration_time)
            )
        )
        stored = task.wait() == Status.DONE
        if not stored:
            logger.info("%r was not stored: %s", key, task.message)
        return stored

    def get(self, key: str, latest: bool = False) -> ValueWithExpiration | None:
        """Returns None if the key has no value. The value of a key with subkeys is a dict of ValueWithExpiration."""
        task = Task(self._handle.call(library.apiary_get, _key(key), latest))
        task.wait()
        entries = {
            bytes(entry.subkey): ValueWithExpiration(unpack(bytes(entry.value)), entry.expiration_s)
            for entry in task.items(library.apiary_entry_at)
        }
        if not entries or b"" in entries:
            return entries.get(b"")
        expiration_time = max(entry.expiration_time for entry in entries.values())
        return ValueWithExpiration({unpack(subkey): entry for subkey, entry in entries.items()}, expiration_time)

    def shutdown(self) -> None:
        """Stops the peer, and shuts down its averagers."""
        self._handle.close()

    def __enter__(self) -> "DHT":
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
