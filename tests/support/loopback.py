"""Settings that keep every client on this machine. Apply them before importing `datasets`."""

import os
import socket

KEY, SECRET, TOKEN = "hfx-test-key", "hfx-test-secret", "hf_test"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def confine(home):
    """Point the clients at loopback ports, on which a fixture may later start a server."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "HF_", "FSSPEC_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    hub = f"http://127.0.0.1:{free_port()}"
    os.environ.update(
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_CONFIG_FILE=os.path.join(home, "aws-config"),
        AWS_SHARED_CREDENTIALS_FILE=os.path.join(home, "aws-credentials"),
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{free_port()}",
        HF_DATASETS_DISABLE_PROGRESS_BARS="1",
        HF_ENDPOINT=hub,
        HF_HOME=os.path.join(home, "huggingface"),
        HF_HUB_DISABLE_PROGRESS_BARS="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_HUB_DISABLE_XET="1",
        HF_TOKEN=TOKEN,
        HF_UPDATE_DOWNLOAD_COUNTS="0",
        HF_XET_CLIENT_RETRY_MAX_ATTEMPTS="1",
        HF_XET_CLIENT_RETRY_BASE_DELAY="1ms",
        HF_XET_DATA_DEFAULT_CAS_ENDPOINT=hub,
        HF_XET_TELEMETRY_ENABLED="0",
        HF_XET_XORB_COMPRESSION_POLICY="none",
    )
