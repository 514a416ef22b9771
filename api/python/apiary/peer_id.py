"""PeerID: a peer's id as text, with the methods of hivemind's class."""


class PeerID(str):
    def to_bytes(self) -> bytes:
        import base58  # nothing else needs it

        return bytes(base58.b58decode(str(self)))

    def to_base58(self) -> str:
        return str(self)

    to_string = to_base58

    @classmethod
    def from_base58(cls, text: str) -> "PeerID":
        return cls(text)
