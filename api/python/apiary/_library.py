"""The ctypes bindings of apiary.h. ctypes releases the interpreter lock for every call."""

import ctypes
import enum
import os
from ctypes import POINTER, c_bool, c_char, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p
from numbers import Real
from typing import Any

# The library reads a time of 0 as its default, so this stands for no time at all.
INSTANT_S = 1e-9
FOREVER = -1.0


class ApiaryError(RuntimeError):
    """The library could not do what it was asked, and says why."""


class Status(enum.IntEnum):
    PENDING = 0
    DONE = 1
    PARTIAL = 2
    FAILED = 3
    INVALID = 4


class Atomic(enum.IntEnum):
    AUTO = 0
    TRUE = 1
    FALSE = 2


class Guarantee(enum.IntEnum):
    NONE = 0
    ATOMIC = 1
    SAME_BITS = 2


class Outcome(enum.IntEnum):
    NOTHING = 0
    SYNCED = 1
    DOWNLOADED = 2
    MISSED = 3


class Bytes(ctypes.Structure):
    _fields_ = [("data", POINTER(c_char)), ("size", c_size_t)]

    @classmethod
    def of(cls, data: bytes) -> "Bytes":
        return cls(ctypes.create_string_buffer(data, len(data)), len(data))

    def __bytes__(self) -> bytes:
        return ctypes.string_at(self.data, self.size)


class Error(ctypes.Structure):
    _fields_ = [("message", c_char * 640)]

    def __str__(self) -> str:
        return text(self.message)


class Sized(ctypes.Structure):
    """A struct that starts with its own size. Text fields take str, and None leaves a field at its default."""

    def __init__(self, **fields: object) -> None:
        super().__init__(ctypes.sizeof(self))
        kinds = {field[0]: field[1] for field in self._fields_}
        for name, value in fields.items():
            if value is not None:
                self._set(name, kinds[name], value)

    def _set(self, name: str, kind: type, value: Any) -> None:
        """ctypes alone would take an int for a text's address, False for 0, any text for True, and wrap large ints."""
        argument = name.removesuffix("_s")
        if (
            (kind is c_char_p and not isinstance(value, str | bytes))
            or (kind in (c_size_t, c_double) and isinstance(value, bool))
            or (kind is c_bool and isinstance(value, str))
        ):
            raise TypeError(f"{argument} cannot be {value!r}")
        if isinstance(value, Real) and value < 0:
            raise ValueError(f"{argument} must not be negative")
        try:
            setattr(self, name, c_text(value) if isinstance(value, str) else value)
        except TypeError as error:
            raise TypeError(f"{argument} cannot be {value!r}") from error
        if kind is c_size_t and getattr(self, name) != value:
            raise ValueError(f"{argument} is too large")


class PeerOptions(Sized):
    _fields_ = [
        ("size", c_size_t),
        ("initial_peers", c_char_p),
        ("host_maddrs", c_char_p),
        ("announce_maddrs", c_char_p),
        ("identity_path", c_char_p),
        ("client_mode", c_bool),
        ("allow_plaintext", c_bool),
        ("signs_records", c_bool),
        ("join_timeout_s", c_double),
        ("wait_timeout_s", c_double),
        ("allow_peers", c_char_p),
        ("max_queued_bytes", c_size_t),
        ("io_threads", c_size_t),
        ("use_auto_relay", c_bool),
        ("no_listen", c_bool),
        ("nat_port_map", c_bool),
        ("no_relay", c_bool),
        ("no_auto_nat", c_bool),
        ("relay_service", c_bool),
        ("trusted_relays", c_char_p),
        ("force_reachability", c_char_p),
        ("relay_max_reservations", c_size_t),
        ("relay_max_circuits", c_size_t),
        ("relay_max_bytes", c_double),
        ("relay_max_time_s", c_double),
        ("relay_max_bits_per_s", c_double),
    ]


class PeerInfo(Sized):
    _fields_ = [
        ("size", c_size_t),
        ("id", c_char_p),
        ("addresses", c_char_p),
        ("owner", c_char_p),
        ("is_client", c_bool),
        ("known_peers", c_size_t),
        ("silent_peers", c_size_t),
        ("connections", c_size_t),
        ("stored_keys", c_size_t),
        ("stored_bytes", c_size_t),
        ("cached_keys", c_size_t),
        ("refusals", c_size_t),
        ("last_refusal", c_char * 128),
        ("io_threads", c_size_t),
        ("reachability", c_char_p),
        ("relays", c_size_t),
        ("relayed_connections", c_size_t),
        ("punched_connections", c_size_t),
        ("relay_reservations", c_size_t),
        ("relay_circuits", c_size_t),
        ("relay_bytes", c_uint64),
        ("reached", c_char * 384),
    ]


class Entry(ctypes.Structure):
    _fields_ = [("subkey", Bytes), ("value", Bytes), ("expiration_s", c_double)]


VALIDATE = ctypes.CFUNCTYPE(c_bool, c_void_p, Bytes, POINTER(Entry))
SIGN = ctypes.CFUNCTYPE(None, c_void_p, Bytes, POINTER(Entry), POINTER(Bytes))
STRIP = ctypes.CFUNCTYPE(c_size_t, c_void_p, Bytes, POINTER(Entry))


class Validator(Sized):
    _fields_ = [("size", c_size_t), ("validate", VALIDATE), ("sign", SIGN), ("strip", STRIP), ("context", c_void_p)]


class TypedTensor(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        ("shape", POINTER(c_int64)),
        ("rank", c_size_t),
        ("dtype", c_char_p),
        ("strides", POINTER(c_int64)),
    ]


class StateTensor(ctypes.Structure):
    _fields_ = [("data", c_void_p), ("shape", POINTER(c_int64)), ("rank", c_size_t), ("dtype", c_char_p)]


class State(Sized):
    _fields_ = [("size", c_size_t), ("metadata", Bytes), ("tensors", POINTER(StateTensor)), ("tensor_count", c_size_t)]


class AveragerOptions(Sized):
    _fields_ = [
        ("size", c_size_t),
        ("prefix", c_char_p),
        ("target_group_size", c_size_t),
        ("min_group_size", c_size_t),
        ("initial_group_bits", c_char_p),
        ("compression", c_char_p),
        ("state_compression", c_char_p),
        ("part_size_bytes", c_size_t),
        ("connections_per_peer", c_size_t),
        ("bandwidth", c_double),
        ("averaging_alpha", c_double),
        ("min_matchmaking_time_s", c_double),
        ("request_timeout_s", c_double),
        ("silence_timeout_s", c_double),
        ("auxiliary", c_bool),
        ("withholds_state", c_bool),
        ("tags_rounds", c_bool),
        ("requires_grad", c_bool),
        ("class_name", c_char_p),
        ("device", c_char_p),
        ("atomic", c_int),
        ("owns_no_parts", c_bool),
        ("keeps_values", c_bool),
        ("allreduce_timeout_s", c_double),
        ("compression_threshold", c_size_t),
        ("small_compression", c_char_p),
        ("tensor_compressions", POINTER(c_char_p)),
        ("further_state", POINTER(State)),
        ("gives_state_on_request", c_bool),
        ("plan", c_char_p),
        ("has_no_values", c_bool),
        ("client_mode", c_bool),
    ]


class AveragerInfo(Sized):
    _fields_ = [("size", c_size_t), ("has_group", c_bool), ("is_awaited", c_bool), ("is_reducing", c_bool)]


class StepOptions(Sized):
    _fields_ = [
        ("size", c_size_t),
        ("gather", Bytes),
        ("only_follows", c_bool),
        ("timeout_s", c_double),
        ("awaits_trigger", c_bool),
        ("forbids_retries", c_bool),
        ("least_wait_s", c_double),
        ("enough_members", c_size_t),
    ]


class Member(ctypes.Structure):
    _fields_ = [
        ("id", c_char_p),
        ("gather", Bytes),
        ("loss", c_char_p),
        ("rounds_behind", c_uint64),
        ("is_stale", c_bool),
    ]


class StepInfo(Sized):
    _fields_ = [
        ("size", c_size_t),
        ("guarantee", c_int),
        ("must_download", c_bool),
        ("retries", c_size_t),
        ("slowest", POINTER(Member)),
        ("plan", c_char_p),
        ("allreduce_s", c_double),
        ("survey_s", c_double),
    ]


class DownloadOptions(Sized):
    _fields_ = [("size", c_size_t), ("allows_older", c_bool), ("takes_any_state", c_bool), ("timeout_s", c_double)]


class DownloadInfo(Sized):
    _fields_ = [
        ("size", c_size_t),
        ("is_newest", c_bool),
        ("has_timed_out", c_bool),
        ("has_revision", c_bool),
        ("revision", c_uint64),
        ("round", c_uint64),
        ("rounds_behind", c_uint64),
        ("reused_bytes", c_uint64),
        ("bytes_per_s", c_double),
        ("needed_bytes_per_s", c_double),
        ("metadata", Bytes),
        ("tensor_count", c_size_t),
        ("written_count", c_size_t),
    ]


class Donor(ctypes.Structure):
    _fields_ = [("id", c_char_p), ("bytes", c_uint64)]


class ModelTensor(ctypes.Structure):
    _fields_ = [("tensor", TypedTensor), ("fragment", c_size_t), ("is_buffer", c_bool)]


class DilocoOptions(Sized):
    _fields_ = [
        ("size", c_size_t),
        ("run_id", c_char_p),
        ("sync_every", c_uint64),
        ("outer_lr", c_double),
        ("outer_momentum", c_double),
        ("has_no_momentum", c_bool),
        ("fragments", c_size_t),
        ("delay_steps", c_uint64),
        ("mixing", c_double),
        ("compression", c_char_p),
        ("top_k", c_size_t),
        ("error_decay", c_double),
        ("min_group_size", c_size_t),
        ("target_group_size", c_size_t),
        ("timeout_s", c_double),
        ("min_matchmaking_time_s", c_double),
        ("request_timeout_s", c_double),
        ("silence_timeout_s", c_double),
        ("allreduce_timeout_s", c_double),
        ("bandwidth", c_double),
        ("plan", c_char_p),
        ("device", c_char_p),
        ("client_mode", c_bool),
    ]


class DilocoProgress(ctypes.Structure):
    _fields_ = [
        ("revision", c_uint64),
        ("digest", c_uint64),
        ("priority", c_double),
        ("run_steps", c_uint64),
        ("own_steps", c_uint64),
        ("steps_since_sync", c_uint64),
        ("steps_since_download", c_uint64),
        ("pending", c_int),
    ]


class DilocoInfo(Sized):
    _fields_ = [
        ("size", c_size_t),
        ("outcome", c_int),
        ("progress", DilocoProgress),
        ("fragment", c_size_t),
        ("member_count", c_size_t),
        ("bytes_sent", c_uint64),
        ("matchmaking_s", c_double),
        ("allreduce_s", c_double),
        ("download_s", c_double),
        ("value_count", c_size_t),
        ("has_momenta", c_bool),
        ("has_errors", c_bool),
    ]


class DilocoArrays(ctypes.Structure):
    _fields_ = [("weights", c_void_p), ("momenta", c_void_p), ("errors", c_void_p)]


# Each function's result type and argument types.
SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "version": (c_char_p, []),
    "wait": (c_int, [c_void_p, c_double]),
    "message": (c_char_p, [c_void_p]),
    "result": (Bytes, [c_void_p]),
    "release": (None, [c_void_p]),
    "peer_start": (c_void_p, [POINTER(PeerOptions), POINTER(Error)]),
    "join": (c_void_p, [c_void_p]),
    "peer_describe": (None, [c_void_p, POINTER(PeerInfo)]),
    "peer_stop": (None, [c_void_p]),
    "store_by_bytes": (c_void_p, [c_void_p, Bytes, Bytes, Bytes, c_double]),
    "get_by_bytes": (c_void_p, [c_void_p, Bytes, c_bool]),
    "sign_records": (c_bool, [c_void_p, POINTER(Error)]),
    "set_validator": (c_bool, [c_void_p, POINTER(Validator), POINTER(Error)]),
    "entry_at": (POINTER(Entry), [c_void_p, c_size_t]),
    "averager_create_typed": (
        c_void_p,
        [c_void_p, POINTER(AveragerOptions), POINTER(TypedTensor), c_size_t, POINTER(Error)],
    ),
    "averager_close": (None, [c_void_p]),
    "step": (c_void_p, [c_void_p, c_double, POINTER(StepOptions)]),
    "trigger": (None, [c_void_p, c_double]),
    "averager_describe": (None, [c_void_p, POINTER(AveragerInfo)]),
    "set_group_bits": (c_bool, [c_void_p, c_char_p, POINTER(Error)]),
    "lock": (c_void_p, [c_void_p]),
    "unlock": (None, [c_void_p]),
    "cancel": (None, [c_void_p]),
    "step_describe": (None, [c_void_p, POINTER(StepInfo)]),
    "member_at": (POINTER(Member), [c_void_p, c_size_t]),
    "round": (c_uint64, [c_void_p]),
    "revision": (c_uint64, [c_void_p]),
    "group_bits": (None, [c_void_p, c_char_p]),
    "download_with": (c_void_p, [c_void_p, POINTER(DownloadOptions)]),
    "download_describe": (None, [c_void_p, POINTER(DownloadInfo)]),
    "donor_at": (POINTER(Donor), [c_void_p, c_size_t]),
    "tensor_at": (POINTER(StateTensor), [c_void_p, c_size_t]),
    "tensor_read": (c_bool, [c_void_p, c_size_t, c_void_p, c_size_t, POINTER(Error)]),
    "allow_sharing": (None, [c_void_p, c_bool]),
    "set_priority": (None, [c_void_p, c_double]),
    "set_state": (c_bool, [c_void_p, POINTER(State), POINTER(Error)]),
    "await_state_request": (c_void_p, [c_void_p]),
    "give_state": (c_bool, [c_void_p, POINTER(State), POINTER(Error)]),
    "withhold_state": (None, [c_void_p, c_char_p]),
    "lock_reading": (c_void_p, [c_void_p]),
    "unlock_reading": (None, [c_void_p]),
    "diloco_create": (c_void_p, [c_void_p, POINTER(DilocoOptions), POINTER(ModelTensor), c_size_t, POINTER(Error)]),
    "diloco_close": (None, [c_void_p]),
    "diloco_start": (c_void_p, [c_void_p]),
    "diloco_step": (c_void_p, [c_void_p]),
    "diloco_finish_sync": (c_void_p, [c_void_p]),
    "diloco_save": (c_void_p, [c_void_p, POINTER(DilocoArrays)]),
    "diloco_load": (c_void_p, [c_void_p, POINTER(DilocoProgress), POINTER(DilocoArrays)]),
    "diloco_is_due": (c_bool, [c_void_p]),
    "diloco_cancel": (None, [c_void_p]),
    "diloco_describe": (None, [c_void_p, POINTER(DilocoInfo)]),
}

library = ctypes.CDLL(os.environ.get("APIARY_LIBRARY") or os.path.join(os.path.dirname(__file__), "libapiary.so"))


def bind(signatures: dict[str, tuple[type | None, list[type]]]) -> None:
    for name, signature in signatures.items():
        function = getattr(library, f"apiary_{name}")
        function.restype, function.argtypes = signature


bind(SIGNATURES)


def text(value: bytes) -> str:
    return value.decode(errors="replace")


def c_text(value: str) -> bytes:
    if "\0" in value:
        raise ValueError(f"{value!r} holds a NUL character")
    return value.encode()


def is_zero(value: object) -> bool:
    """False is not 0 here, so that it reaches Sized, which refuses it as a number."""
    return value == 0 and value is not False


def refuse_zeros(**arguments: object) -> None:
    """For arguments where 0 cannot work, and the library would silently put its default in the place."""
    for name, value in arguments.items():
        if is_zero(value):
            raise ValueError(f"{name} must be more than 0; leave it out for the default")


def version() -> str:
    return text(library.apiary_version())
