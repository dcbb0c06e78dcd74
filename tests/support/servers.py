"""Real servers on the loopback ports that `loopback.confine` chose."""

import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import botocore.session

from tests.support import hub_buckets, loopback  # noqa: F401 (It adds its routes.)
from tests.support.hub_server import HubServer

# The path of a MinIO binary to test against instead of moto.
MINIO = os.environ.get("HFX_TEST_MINIO")


def moto_command(port):
    return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]


@contextmanager
def s3(root):
    port = urlsplit(os.environ["AWS_ENDPOINT_URL"]).port
    command = moto_command(port)
    if MINIO:
        command = [MINIO, "server", root / "data", "--address", f"127.0.0.1:{port}"]
        command += ["--certs-dir", root / "certs", "--quiet"]
    settings = {"MINIO_ROOT_USER": loopback.KEY, "MINIO_ROOT_PASSWORD": loopback.SECRET}
    settings |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    with process(command, port, env=os.environ | settings):
        yield botocore.session.get_session().create_client("s3")


@contextmanager
def hub(root):
    with HubServer(urlsplit(os.environ["HF_ENDPOINT"]).port, root) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@contextmanager
def process(command, port, **arguments):
    server = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **arguments
    )
    try:
        until(lambda: server.poll() is not None or _listens(port))
        assert server.poll() is None, f"{command} did not start"
        yield server
    finally:
        server.kill()
        server.wait()


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
