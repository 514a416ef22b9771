"""Record validators, with hivemind's interface. hivemind's own objects do as well."""

import contextlib
import dataclasses
import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from apiary._library import SIGN, STRIP, VALIDATE, ApiaryError, Bytes, Validator
from apiary._packing import key_source, unpack

logger = logging.getLogger("apiary")


@dataclasses.dataclass(frozen=True)
class DHTRecord:
    """The key is its id, and the subkey and the value are msgpack. A key with a single value has an empty subkey."""

    key: bytes
    subkey: bytes
    value: bytes
    expiration_time: float


class RecordValidatorBase:
    """Validators sign by rising priority, and validate and strip by falling priority."""

    @property
    def priority(self) -> int:
        return 0

    def validate(self, record: DHTRecord) -> bool:
        raise NotImplementedError

    def sign_value(self, record: DHTRecord) -> bytes:
        """Returns the value with a signature appended."""
        return record.value

    def strip_value(self, record: DHTRecord) -> bytes:
        return record.value

    def merge_with(self, other: "RecordValidatorBase") -> bool:
        """Returns True if this validator does the other's work too from now on."""
        return False


class RSASignatureValidator(RecordValidatorBase):
    """Makes a DHT sign its records. Every DHT checks the signatures of others, with or without it."""

    _key: bytes | None = None

    @property
    def local_public_key(self) -> bytes:
        if self._key is None:
            raise ApiaryError("the key is the DHT's, so add the validator to one first")
        return self._key


class SchemaValidator(RecordValidatorBase):
    """Holds the keys that a pydantic (version 1) model names to its fields' types, without any conversion."""

    def __init__(self, schema: Any, allow_extra_keys: bool = True, prefix: str | None = None) -> None:
        self._allows_extra_keys = allow_extra_keys
        self._fields = {
            hashlib.sha1(key_source(name if prefix is None else f"{prefix}_{name}")).digest(): [(schema, field)]
            for name, field in schema.__fields__.items()
        }

    def validate(self, record: DHTRecord) -> bool:
        if record.key not in self._fields:
            return self._allows_extra_keys
        value = unpack(record.value)
        if not record.subkey and isinstance(value, dict):
            return False  # it would pass for a dictionary of subkeys
        value = {unpack(record.subkey): value} if record.subkey else value
        for schema, field in self._fields[record.key]:
            parsed, errors = field.validate(value, {}, loc=field.name, cls=schema)
            if not errors and schema.construct(**{field.name: parsed}).dict()[field.name] == value:
                return True
        return False

    def merge_with(self, other: RecordValidatorBase) -> bool:
        if not isinstance(other, SchemaValidator):
            return False
        for key, fields in other._fields.items():
            self._fields[key] = self._fields.get(key, []) + fields
        self._allows_extra_keys |= other._allows_extra_keys
        return True


def _record_of(key: Bytes, entry: Any) -> DHTRecord:
    return DHTRecord(bytes(key), bytes(entry.contents.subkey), bytes(entry.contents.value), entry.contents.expiration_s)


@contextlib.contextmanager
def _logging_errors() -> Iterator[None]:
    """An exception cannot pass through the library, so it only refuses the record."""
    try:
        yield
    except Exception:
        logger.warning("a record validator has failed", exc_info=True)


class ValidatorChain:
    """A DHT's validators as one, for the library. Its thread reads the lists, so they are replaced and not changed."""

    def __init__(self) -> None:
        self._validators: list[RecordValidatorBase] = []
        # hivemind's RSA validators. They only sign, since the library checks and strips such signatures first.
        self._signers: list[RecordValidatorBase] = []
        self._stored = Bytes()
        self.description = Validator(validate=VALIDATE(self._validate), sign=SIGN(self._sign), strip=STRIP(self._strip))

    def extend(self, validators: Iterable[RecordValidatorBase], sign_records: Callable[[], bytes]) -> None:
        for validator in validators:
            if not hasattr(validator, "validate"):
                raise TypeError(f"a record validator has a method validate, and {validator!r} does not")
            if isinstance(validator, RSASignatureValidator):
                validator._key = sign_records()
            elif hasattr(validator, "local_public_key"):
                self._signers = [*self._signers, validator]
            elif not any(known.merge_with(validator) for known in self._validators):
                self._validators = sorted([*self._validators, validator], key=lambda each: each.priority)

    def _validate(self, _: object, key: Bytes, entry: Any) -> bool:
        with _logging_errors():
            record = _record_of(key, entry)
            for validator in reversed(self._validators):
                if not validator.validate(record):
                    return False
                record = dataclasses.replace(record, value=validator.strip_value(record))
            return True
        return False

    def _sign(self, _: object, key: Bytes, entry: Any, stored: Any) -> None:
        with _logging_errors():
            record = _record_of(key, entry)
            for validator in self._validators + self._signers:
                record = dataclasses.replace(record, value=validator.sign_value(record))
            stored[0] = self._stored = Bytes.of(record.value)

    def _strip(self, _: object, key: Bytes, entry: Any) -> int:
        record = _record_of(key, entry)
        with _logging_errors():
            for validator in reversed(self._validators):
                record = dataclasses.replace(record, value=validator.strip_value(record))
        return len(record.value)
