"""Encrypts, decrypts and signs stored data under the server's secret key."""

import hmac
import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from wakeline.core.errors import WakelineError

_SALT_BYTES = 12
_NONCE_BYTES = 12
_FORMAT_VERSION = b"\x01"
_NONCE_OFFSET = len(_FORMAT_VERSION) + _SALT_BYTES
_CIPHERTEXT_OFFSET = _NONCE_OFFSET + _NONCE_BYTES


def _compute_hmac(key: bytes, message: bytes) -> bytes:
    return hmac.digest(key, message, "sha256")


class Encryptor:
    """An encrypted value consists of a format byte, a salt, a nonce and the AES-GCM ciphertext."""

    def __init__(self, key: bytes) -> None:
        # Stored data depends on these three labels, so they must never change.
        self._encryption_key = _compute_hmac(key, b"wakeline seal")
        self._signing_key = _compute_hmac(key, b"wakeline sign")
        # Identifies the key without revealing it.
        self.fingerprint = _compute_hmac(key, b"wakeline fingerprint")[:16].hex()

    def encrypt(self, data: bytes, associated_data: str) -> bytes:
        """Returns `data` encrypted. It decrypts only with the same `associated_data`, which binds it to its row."""
        header = _FORMAT_VERSION + os.urandom(_SALT_BYTES + _NONCE_BYTES)
        return header + self._create_cipher(header).encrypt(header[_NONCE_OFFSET:], data, associated_data.encode())

    def decrypt(self, encrypted: bytes, associated_data: str) -> bytes:
        """Raises `WakelineError` if `encrypted` is corrupt, or has another key or other `associated_data`."""
        nonce, ciphertext = encrypted[_NONCE_OFFSET:_CIPHERTEXT_OFFSET], encrypted[_CIPHERTEXT_OFFSET:]
        try:
            return self._create_cipher(encrypted).decrypt(nonce, ciphertext, associated_data.encode())
        except (InvalidTag, ValueError):
            raise WakelineError(
                "sealed_data_corrupt",
                f"Encrypted value {associated_data} is damaged or has another key. Restore it from a backup.",
            ) from None

    def compute_mac(self, data: bytes) -> str:
        """Returns the HMAC-SHA256 of `data`, in hex."""
        return _compute_hmac(self._signing_key, data).hex()

    def _create_cipher(self, encrypted: bytes) -> AESGCM:
        # One key is safe for 2**32 random nonces, which a busy server can reach, so each value has its own key.
        return AESGCM(_compute_hmac(self._encryption_key, encrypted[:_NONCE_OFFSET]))
