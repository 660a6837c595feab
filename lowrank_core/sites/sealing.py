"""Encrypts and authenticates the objects of a store, with AES-256-GCM."""

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from lowrank_core.errors import LowRankError

SECRET_VARIABLE, SHORTEST_SECRET = "LOWRANK_SECRET", 16
MAGIC, FORMAT_VERSION, SALT_BYTES = b"lowrank", 1, 32
NONCE = bytes(12)
"""Racing writers put different bytes under one path, so every write has a key of its own. No key is used twice."""


def read_secret() -> bytes:
    secret = os.fsencode(os.environ.get(SECRET_VARIABLE, "").strip())
    if len(secret) < SHORTEST_SECRET:
        raise LowRankError(
            f"Sites need a shared secret of at least {SHORTEST_SECRET} characters in the environment variable "
            f"{SECRET_VARIABLE}. Make one with `openssl rand -hex 16`, and give every site the same."
        )
    return secret


def seal(secret: bytes, path: str, content: bytes) -> bytes:
    """Return an object that opens only under this path, which has the run's id in it."""
    header = MAGIC + bytes([FORMAT_VERSION]) + os.urandom(SALT_BYTES)
    return header + _cipher(secret, header).encrypt(NONCE, content, path.encode())


def unseal(secret: bytes, path: str, sealed: bytes) -> bytes:
    header_length = len(MAGIC) + 1 + SALT_BYTES
    header, body = sealed[:header_length], sealed[header_length:]
    if len(header) == header_length and header.startswith(MAGIC) and header[len(MAGIC)] > FORMAT_VERSION:
        raise LowRankError(f"The store's object {path} was written by a newer lowrank. Upgrade this one.")
    try:
        return _cipher(secret, header).decrypt(NONCE, body, path.encode())
    except InvalidTag:
        raise LowRankError(
            f"The store's object {path} was written with another {SECRET_VARIABLE}, or is cut, altered or from "
            "elsewhere. Check the secret. If that is right, restore the object, or found a run in another store from a "
            "checkpoint."
        ) from None


def _cipher(secret: bytes, header: bytes) -> AESGCM:
    return AESGCM(HKDF(SHA256(), length=32, salt=header, info=b"an object of a site's store").derive(secret))
