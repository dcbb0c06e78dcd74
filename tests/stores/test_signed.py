"""A file on S3 that is read often is read by a signed URL, and else by botocore."""

import ipaddress
import socket
from datetime import datetime, timedelta, timezone

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from s3fs import S3FileSystem

import hfx
from hfx.common.errors import MissingError
from hfx.common.options import Access
from hfx.stores import open_store
from hfx.stores import s3 as s3_module
from tests.support import loopback, servers
from tests.support.crashes import before_s3_calls

NAME, DATA, READS = "data/a #1?ü+.parquet", bytes(range(256)), 40


@pytest.fixture(autouse=True)
def _new_readers(monkeypatch):
    monkeypatch.setattr(s3_module, "_readers", {})


def calls_of_botocore(store):
    calls = []
    with before_s3_calls(lambda operation, _: calls.append(operation)):
        for start in range(READS):
            assert store.read_range(NAME, start, start + 9) == DATA[start : start + 9]
    return calls.count("GetObject")


def test_only_the_first_reads_go_through_botocore(s3):
    s3.write({NAME: DATA})
    assert calls_of_botocore(open_store(s3.url, Access())) == s3_module._READS_BEFORE_SIGNING


def test_options_that_only_botocore_knows_hold_for_every_read(s3):
    s3.write({NAME: DATA})
    options = {"config_kwargs": {"user_agent": "mine"}}
    assert calls_of_botocore(open_store(s3.url, Access(options))) == READS


def test_a_failure_is_explained_as_usual(s3, monkeypatch):
    monkeypatch.setattr(s3_module, "_REST_SECONDS", 0)
    s3.write({NAME: DATA})
    calls_of_botocore(store := open_store(s3.url, Access()))
    with pytest.raises(hfx.HfxError, match="cut short"):
        store.read_range(NAME, len(DATA) - 5, len(DATA) + 5)
    store.remove(NAME)
    with pytest.raises(MissingError) as caught:
        store.read_range(NAME, 0, 5)
    assert "Signature" not in str(caught.value)


def test_a_connection_that_was_closed_is_replaced(s3):
    s3.write({NAME: DATA})
    calls_of_botocore(store := open_store(s3.url, Access()))
    ((idle,),) = (reader._idle.values() for reader in s3_module._readers.values())
    for connection in idle:
        connection.close()
        connection.sock = socket.socket()
    assert calls_of_botocore(store) == 0


def write_certificate(path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(timezone.utc)
    name, day = x509.Name.from_rfc4514_string("CN=loopback"), timedelta(1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, False).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    path.write_bytes(private + certificate.public_bytes(pem))
    return str(path)


@pytest.mark.slow
def test_tls_trusts_the_bundle_that_botocore_trusts(tmp_path, monkeypatch):
    port = loopback.free_port()
    own, other = write_certificate(tmp_path / "own.pem"), write_certificate(tmp_path / "other.pem")
    monkeypatch.setenv("AWS_CA_BUNDLE", own)
    with servers.process([*servers.moto_command(port), "--ssl-cert", own, "--ssl-key", own], port):
        options = {"endpoint_url": f"https://127.0.0.1:{port}"}
        files = S3FileSystem(**options, skip_instance_cache=True)
        files.mkdir("tls")
        files.pipe_file(f"tls/{NAME}", DATA)
        store = open_store("s3://tls", Access(options))
        assert calls_of_botocore(store) == s3_module._READS_BEFORE_SIGNING
        s3_module._readers.clear()
        monkeypatch.setenv("AWS_CA_BUNDLE", other)  # botocore's client keeps the first.
        assert calls_of_botocore(store) == READS
