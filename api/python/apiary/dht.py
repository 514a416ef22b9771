"""DHT: a peer of a hivemind swarm, with store and get, and tensor transfer."""

import contextlib
import logging
import os
import time
import weakref
from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import Any, Literal, NamedTuple, overload

from apiary import _transfer
from apiary._futures import Future, Waiters
from apiary._handles import Handle, Task
from apiary._library import (
    INSTANT_S,
    ApiaryError,
    Bytes,
    Error,
    PeerInfo,
    PeerOptions,
    Status,
    is_zero,
    library,
    refuse_zeros,
    text,
)
from apiary._packing import key_source, pack, unpack
from apiary.peer_id import PeerID
from apiary.validators import RecordValidatorBase, ValidatorChain

logger = logging.getLogger("apiary")
IO_THREADS_MAX = 256
Addresses = str | Iterable[object] | None


class ValueWithExpiration(NamedTuple):
    value: Any
    expiration_time: float


class Reachability(NamedTuple):
    """How a peer is reached. Its text is the same in words."""

    status: str  # without a relay: "public", "private" or "unknown"
    relays: int
    relayed_connections: int
    punched_connections: int
    relay_reservations: int  # these three are what it does for others, as a relay
    relay_circuits: int
    relay_bytes: int
    description: str

    def __str__(self) -> str:
        return self.description


def get_dht_time() -> float:
    """Returns the time that expiration times are compared with, which is Unix time."""
    return time.time()


def _address_list(addresses: Addresses) -> str | None:
    """An empty list is hivemind's way to give none. An empty text is likelier an unset variable, and gets a warning."""
    words = [addresses] if isinstance(addresses, str) else [str(each) for each in addresses or ()]
    return " ".join(words) if words else None


def _path(name: str, path: object) -> str | bytes | None:
    """An empty list of allowed peers, say, must not pass for no restriction."""
    if path is None:
        return None
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"{name} is the path of a file or None, and not {path!r}")
    if not os.fspath(path):
        raise ValueError(f"{name} is empty; pass None for no file")
    return os.fspath(path)


def _key(key: object) -> Bytes:
    return Bytes.of(key_source(key))


def _value_of(task: Task) -> ValueWithExpiration | None:
    task.wait()
    entries = {
        bytes(entry.subkey): ValueWithExpiration(unpack(bytes(entry.value)), entry.expiration_s)
        for entry in task.items(library.apiary_entry_at)
    }
    if not entries or b"" in entries:
        return entries.get(b"")
    expiration_time = max(entry.expiration_time for entry in entries.values())
    return ValueWithExpiration({unpack(subkey): entry for subkey, entry in entries.items()}, expiration_time)


def _is_stored(task: Task, key: object) -> bool:
    stored = task.wait() == Status.DONE
    if not stored:
        logger.info("%r was not stored: %s", key, task.message)
    return stored


def _io_threads(count: object) -> int | None:
    if count == "auto":
        return None
    if isinstance(count, bool) or not isinstance(count, Integral) or not 1 <= int(count) <= IO_THREADS_MAX:
        raise ValueError(f"io_threads is 'auto' or an int from 1 to {IO_THREADS_MAX}, and not {count!r}")
    return int(count)


def check_dht(dht: object) -> None:
    if not isinstance(dht, DHT):
        raise TypeError(f"dht must be an apiary.DHT, and is a {type(dht).__module__}.{type(dht).__name__}")


class DHT:
    """Joins the swarm of `initial_peers`, or without any starts one. It listens on loopback unless told otherwise.

    With `start=False` it does so in run_in_background. `daemon`, `num_workers` and `shutdown_timeout` have no effect,
    since it has no process of its own.

    The arguments for NAT are hivemind's, but `nat_port_map` is off by default and a peer is a relay only with
    `relay_service`. `relay_max_rate` is in bits a second, and math.inf lifts a limit on bytes, time or rate.
    """

    peer_id: PeerID
    client_mode: bool
    io_threads: int
    # With sign_records, only this peer can write an entry whose subkey is bytes that contain this tag.
    local_public_key: bytes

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
        use_relay: bool = True,
        use_auto_relay: bool = False,
        trusted_relays: Addresses = None,
        force_reachability: Literal["public", "private"] | None = None,
        auto_nat: bool = True,
        nat_port_map: bool = False,
        no_listen: bool = False,
        relay_service: bool = False,
        relay_max_reservations: int | None = None,
        relay_max_circuits: int | None = None,
        relay_max_bytes: float | None = None,
        relay_max_time: float | None = None,
        relay_max_rate: float | None = None,
        record_validators: Iterable[RecordValidatorBase] = (),
        await_ready: bool = True,
        daemon: bool = True,
        num_workers: int | None = None,
        shutdown_timeout: float | None = None,
    ) -> None:
        if security not in ("noise", "none"):
            raise ValueError(f"security is 'noise' or 'none', and not {security!r}")
        refuse_zeros(
            wait_timeout=wait_timeout,
            max_queued_bytes=max_queued_bytes,
            relay_max_reservations=relay_max_reservations,
            relay_max_circuits=relay_max_circuits,
            relay_max_bytes=relay_max_bytes,
            relay_max_time=relay_max_time,
            relay_max_rate=relay_max_rate,
        )
        self._options = PeerOptions(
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
            no_relay=not use_relay,
            use_auto_relay=use_auto_relay,
            trusted_relays=_address_list(trusted_relays),
            force_reachability=force_reachability,
            no_auto_nat=not auto_nat,
            nat_port_map=nat_port_map,
            no_listen=no_listen,
            relay_service=relay_service,
            relay_max_reservations=relay_max_reservations,
            relay_max_circuits=relay_max_circuits,
            relay_max_bytes=relay_max_bytes,
            relay_max_time_s=relay_max_time,
            relay_max_bits_per_s=relay_max_rate,
        )
        self._handle = Handle(0, library.apiary_peer_stop)
        self._handle.absence = "it has not been started; call run_in_background"
        self._validators, self._waiters = ValidatorChain(), Waiters()
        self._offers = _transfer.Offers()
        self._first_validators = list(record_validators)
        self._joining: Task | None = None
        self._addresses: list[str] = []
        self.client_mode = bool(client_mode)
        if start:
            self.run_in_background(await_ready)

    def run_in_background(self, await_ready: bool = True, timeout: float | None = None) -> None:
        """Starts the peer. Without `await_ready` it returns before it has joined, and later calls wait for that."""
        if self._joining:
            raise ApiaryError("it has been started already")
        error = Error()
        pointer = library.apiary_peer_start(self._options, error)
        if not pointer:
            raise ApiaryError(str(error))
        self._handle = Handle(pointer, library.apiary_peer_stop, borrowed=(self._validators, self._offers))
        weakref.finalize(self, self._handle.close)
        with self._shut_down_on_error():
            self.add_validators(self._first_validators)
            self._describe()
            self._joining, self._has_joined = Task(self._handle.call(library.apiary_join)), False
        if await_ready:
            self.wait_until_ready(timeout)

    @contextlib.contextmanager
    def _shut_down_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.shutdown()
            raise

    def wait_until_ready(self, timeout: float | None = None) -> None:
        """Raises ApiaryError if the peer cannot join, and TimeoutError if it still tries after that time."""
        task = self._joining
        if task is None or self._has_joined:
            self._handle.call(lambda _: None)
            return
        with self._shut_down_on_error():
            status = task.wait(timeout)
            if status not in (Status.DONE, Status.PENDING):
                raise ApiaryError(f"cannot join the swarm: {task.message}")
        if status == Status.PENDING:
            raise TimeoutError("the peer is still joining")
        if task.message:
            logger.warning("%s", task.message)
        self._describe()
        self._has_joined = True

    def is_alive(self) -> bool:
        return bool(self._handle.pointer)

    def _describe(self) -> None:
        with self._handle.lock:
            info = PeerInfo()
            self._handle.call(library.apiary_peer_describe, info)
            self.peer_id, self.client_mode, self.io_threads = PeerID(text(info.id)), info.is_client, info.io_threads
            self.local_public_key, self._addresses = info.owner, text(info.addresses).split()

    def get_reachability(self) -> Reachability:
        info = PeerInfo()
        self._handle.call(library.apiary_peer_describe, info)
        return Reachability(
            text(info.reachability),
            info.relays,
            info.relayed_connections,
            info.punched_connections,
            info.relay_reservations,
            info.relay_circuits,
            info.relay_bytes,
            text(info.reached),
        )

    def sign_records(self) -> bytes:
        """Signs from now on, with a new key unless the peer's identity is an RSA key. Returns local_public_key."""
        error = Error()
        if not self._handle.call(library.apiary_sign_records, error):
            raise ApiaryError(str(error))
        self._describe()
        return self.local_public_key

    def add_validators(self, record_validators: Iterable[RecordValidatorBase]) -> None:
        """They run on the peer's own thread, and so must not call the DHT."""
        validators, error = list(record_validators), Error()
        if not validators:
            return
        self._validators.extend(validators, self.sign_records)
        if not self._handle.call(library.apiary_set_validator, self._validators.description, error):
            raise ApiaryError(str(error))

    def get_visible_maddrs(self, latest: bool = False) -> list[str]:
        """Returns this peer's present addresses, which other peers can pass as their initial_peers."""
        # A peer that is shut down keeps its last ones, and so does a forked child.
        if os.getpid() == self._handle.process:
            with contextlib.suppress(ApiaryError):
                self._describe()
        return list(self._addresses)

    @overload
    def store(
        self,
        key: object,
        value: object,
        expiration_time: float,
        subkey: object = ...,
        return_future: Literal[False] = ...,
    ) -> bool: ...

    @overload
    def store(
        self, key: object, value: object, expiration_time: float, subkey: object = ..., *, return_future: Literal[True]
    ) -> Future[bool]: ...

    def store(
        self, key: object, value: object, expiration_time: float, subkey: object = None, return_future: bool = False
    ) -> bool | Future[bool]:
        """Stores the value until `expiration_time`. Returns False, and logs the reason, if the swarm refused it."""
        record = _key(key), Bytes.of(b"" if subkey is None else pack(subkey)), Bytes.of(pack(value))
        self.wait_until_ready()
        task = Task(self._handle.call(library.apiary_store_by_bytes, *record, float(expiration_time)))
        return self._waiters.submit(lambda: _is_stored(task, key)) if return_future else _is_stored(task, key)

    @overload
    def get(
        self, key: object, latest: bool = ..., return_future: Literal[False] = ...
    ) -> ValueWithExpiration | None: ...

    @overload
    def get(
        self, key: object, latest: bool = ..., *, return_future: Literal[True]
    ) -> Future[ValueWithExpiration | None]: ...

    def get(
        self, key: object, latest: bool = False, return_future: bool = False
    ) -> ValueWithExpiration | Future[ValueWithExpiration | None] | None:
        """Returns None if the key has no value. The value of a key with subkeys is a dict of ValueWithExpiration."""
        self.wait_until_ready()
        task = Task(self._handle.call(library.apiary_get_by_bytes, _key(key), latest))
        return self._waiters.submit(lambda: _value_of(task)) if return_future else _value_of(task)

    def offer(self, tensor: Any, *, copy: bool = True, transport: str = "auto", receiver: str | None = None) -> bytes:
        """Returns a reference, with which other peers can fetch the tensor until it is released.

        Without `copy` it is sent from its own memory, and must not change until then. docs/transfer.md has the rest.
        """
        return self._offers.add(self._handle, tensor, copy, transport, receiver)

    def fetch(self, reference: bytes, out: Any = None, *, transport: str = "auto", timeout: float | None = None) -> Any:
        """Returns an offered tensor: in `out`, or else as a new one of the offered kind, in the host's memory."""
        return _transfer.fetch(self._handle, reference, out, transport, timeout)

    def release(self, reference: bytes) -> None:
        """Ends an offer of this peer. Fetches that have begun still finish."""
        self._offers.release(self._handle, reference)

    def shutdown(self) -> None:
        """Stops the peer, and shuts down its averagers, optimizers and server."""
        self._handle.close()

    def __enter__(self) -> "DHT":
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
