"""msgpack as hivemind writes it, in which a tuple stays a tuple."""

from typing import Any

import msgpack

TUPLE_CODE = 0x40


def _pack_other(value: object) -> object:
    if isinstance(value, tuple):
        return msgpack.ExtType(TUPLE_CODE, pack(list(value)))
    if isinstance(value, str):  # such as a PeerID
        return "".join(value)
    raise TypeError(f"a {type(value).__name__} cannot be sent; use numbers, str, bytes, lists, tuples and dicts")


def _unpack_other(code: int, data: bytes) -> object:
    return tuple(unpack(data)) if code == TUPLE_CODE else msgpack.ExtType(code, data)


def pack(value: object) -> bytes:
    return bytes(msgpack.packb(value, default=_pack_other, strict_types=True))


def unpack(data: bytes) -> Any:
    """Another peer may have written anything, so bytes that are not msgpack are returned unchanged."""
    try:
        return msgpack.unpackb(data, ext_hook=_unpack_other, strict_map_key=False)
    except (ValueError, TypeError, RecursionError, msgpack.UnpackException):
        return data


def key_source(key: object) -> bytes:
    """The bytes whose hash is a DHT key's id."""
    return key if isinstance(key, bytes) else pack(key)
