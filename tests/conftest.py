import atexit
import gc
import shutil
import tempfile

from tests.support import loopback

# The clients read their settings when they are imported, so this comes first.
_HOME = tempfile.mkdtemp(prefix="hfx-tests-")
atexit.register(shutil.rmtree, _HOME, ignore_errors=True)
loopback.confine(_HOME)

import datasets  # noqa: E402
import fsspec  # noqa: E402
import pytest  # noqa: E402
from hypothesis import HealthCheck, Phase, settings  # noqa: E402
from hypothesis.internal.conjecture import providers  # noqa: E402

from hfx.stores import requests as retries  # noqa: E402
from tests.support import other_servers, places, servers  # noqa: E402

datasets.config.USE_PARQUET_EXPORT = False
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # Shrinking a failure takes minutes.
    suppress_health_check=HealthCheck,
)
settings.load_profile("seeded")
# Hypothesis also draws the constants of the modules imported so far, which depend on the tests'
# order. Without those, each run has the same examples.
providers._get_local_constants = lambda: providers._local_constants


def pytest_make_parametrize_id(val, argname):
    """An archive holds the time of day, and every xdist worker must arrive at the same names."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """The collector, and older pyarrow at each CSV read, would walk all imported libraries."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_WAIT", 0.002)
    # Stock sleeps for seconds after each Parquet stream, against a hang at exit.
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, raising=False)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """An empty cache for `datasets`."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder)
    # Once `datasets` has a temporary cache, it asks each new dataset for its cache files.
    monkeypatch.setattr(datasets.fingerprint, "_TEMP_DIR_FOR_TEMP_CACHE_FILES", None)
    return folder


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with servers.s3(tmp_path_factory.mktemp("s3")) as client:
        yield client


@pytest.fixture(scope="session")
def hub_server(tmp_path_factory):
    with servers.hub(tmp_path_factory.mktemp("hub")) as server:
        yield server


@pytest.fixture(scope="session")
def azure_server():
    with other_servers.azure() as server:
        yield server


@pytest.fixture(scope="module")
def sftp_server():
    """Not for the session, as each open connection has threads that poll."""
    with other_servers.sftp() as server:
        yield server


@pytest.fixture
def local(tmp_path):
    return places.Local(tmp_path / "place")


@pytest.fixture
def s3(s3_server, tmp_path):
    return places.S3(s3_server, tmp_path)


@pytest.fixture
def hub(hub_server):
    hub_server.faults.clear()
    hub_server.requests.clear()
    return places.Hub(hub_server)


@pytest.fixture
def bucket(hub):
    if not hasattr(hub.api, "batch_bucket_files"):
        pytest.skip("this release of huggingface_hub has no buckets")
    return places.Bucket(hub.server)


@pytest.fixture
def azure(azure_server, tmp_path, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "abfs", azure_server.options)
    return places.Azure(azure_server, tmp_path)


@pytest.fixture
def sftp(sftp_server, tmp_path, monkeypatch):
    login = {"password": other_servers.PASSWORD, "allow_agent": False, "look_for_keys": False}
    monkeypatch.setitem(fsspec.config.conf, "sftp", login)
    return places.Sftp(sftp_server, tmp_path / "served")


@pytest.fixture(params=["local", "s3", "hub"])
def place(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["s3", "hub"])
def remote(request):
    return request.getfixturevalue(request.param)
