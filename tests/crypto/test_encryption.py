import base64
from concurrent.futures import ThreadPoolExecutor

import pytest

from wakeline.core.errors import InvalidInputError, WakelineError
from wakeline.crypto.encryption import Encryptor
from wakeline.crypto.keys import KEY_ENV_VAR, KEY_FILE_NAME, load_secret_key

KEY = bytes(range(224, 256))
ENCRYPTOR, OTHER_ENCRYPTOR = Encryptor(KEY), Encryptor(bytes(32))


@pytest.fixture(autouse=True)
def unset_key_variable(monkeypatch):
    monkeypatch.delenv(KEY_ENV_VAR, raising=False)


def test_encryption_round_trips_and_hides_plaintext():
    encrypted = ENCRYPTOR.encrypt(b"the answer", "result:1")
    assert Encryptor(KEY).decrypt(encrypted, "result:1") == b"the answer"
    assert b"answer" not in encrypted
    assert encrypted != ENCRYPTOR.encrypt(b"the answer", "result:1")


def test_wrong_row_wrong_key_or_corruption_fails():
    encrypted = ENCRYPTOR.encrypt(b"the answer", "result:1")
    invalid_values = [ENCRYPTOR.encrypt(b"the answer", "result:2"), OTHER_ENCRYPTOR.encrypt(b"the answer", "result:1")]
    for offset in range(len(encrypted)):
        invalid_values += [
            encrypted[:offset],
            encrypted[:offset] + bytes([encrypted[offset] ^ 1]) + encrypted[offset + 1 :],
        ]
    for value in invalid_values:
        with pytest.raises(WakelineError) as raised:
            ENCRYPTOR.decrypt(value, "result:1")
        assert raised.value.code == "sealed_data_corrupt"


def test_signatures_and_fingerprints_depend_on_key():
    assert (
        Encryptor(KEY).compute_mac(b"a")
        == ENCRYPTOR.compute_mac(b"a")
        not in (ENCRYPTOR.compute_mac(b"b"), OTHER_ENCRYPTOR.compute_mac(b"a"))
    )
    assert Encryptor(KEY).fingerprint == ENCRYPTOR.fingerprint != OTHER_ENCRYPTOR.fingerprint


def test_concurrent_starts_create_one_private_key_file(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        keys = set(pool.map(lambda _: load_secret_key(tmp_path, create=True), range(8)))
    assert keys == {load_secret_key(tmp_path, create=False)}
    assert [(path.name, path.stat().st_mode & 0o777) for path in tmp_path.iterdir()] == [(KEY_FILE_NAME, 0o600)]


@pytest.mark.parametrize("text", [KEY.hex(), base64.b64encode(KEY).decode(), base64.urlsafe_b64encode(KEY).decode()])
def test_key_is_read_from_environment(tmp_path, monkeypatch, text):
    monkeypatch.setenv(KEY_ENV_VAR, text)
    assert load_secret_key(tmp_path, create=True) == KEY
    assert not list(tmp_path.iterdir())


def test_missing_or_invalid_key_error_gives_fix(tmp_path, monkeypatch):
    with pytest.raises(InvalidInputError, match="restore that file"):
        load_secret_key(tmp_path, create=False)
    monkeypatch.setenv(KEY_ENV_VAR, "hunter22")
    with pytest.raises(InvalidInputError, match="32 bytes as hex or base64") as raised:
        load_secret_key(tmp_path, create=True)
    assert "hunter22" not in raised.value.message
