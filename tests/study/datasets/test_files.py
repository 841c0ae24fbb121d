import functools
import hashlib
import http.server
import shutil
import threading
from pathlib import Path

import numpy as np
import pooch
import pytest

from fracax import study
from fracax.study._datasets import har, mnist
from tests.study.datasets.synthetic import assert_datasets_equal

PUBLISHED_DATA_DIRECTORY = Path(__file__).parents[4] / "shared" / "data"


def test_loaders_expand_home_and_read_archives_in_directory(
    mnist_directory, har_directory, tmp_path, monkeypatch
):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path))
    shutil.make_archive(tmp_path / "downloads" / "hapt", "zip", har_directory.parent)
    shutil.make_archive(tmp_path / "downloads" / "digits", "zip", mnist_directory)
    assert_datasets_equal(study.load_har("~/downloads"), study.load_har(har_directory))
    assert_datasets_equal(study.load_mnist("~/downloads"), study.load_mnist(mnist_directory))


@pytest.fixture
def server(tmp_path, mnist_directory, har_directory, monkeypatch):
    """Serves both datasets on loopback, instead of their real hosts."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    archive = Path(shutil.make_archive(har_directory.parent, "zip", har_directory.parent))

    def compute_sha256(path):
        return hashlib.sha256(path.read_bytes()).hexdigest()

    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{httpd.server_port}"
        hashes = {
            name: compute_sha256(mnist_directory / f"{name}.gz") for name in mnist.SHA256_BY_NAME
        }
        monkeypatch.setattr(mnist, "BASE_URL", f"{address}/mnist/")
        monkeypatch.setattr(mnist, "SHA256_BY_NAME", hashes)
        monkeypatch.setattr(har, "URL", f"{address}/har.zip")
        monkeypatch.setattr(har, "SHA256", compute_sha256(archive))
        monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield httpd
        httpd.shutdown()


def stop_server(server):
    server.shutdown()
    server.server_close()


def test_download_is_cached(server, mnist_directory, har_directory):
    for _ in "online", "offline":
        assert_datasets_equal(study.load_mnist(), study.load_mnist(mnist_directory))
        assert_datasets_equal(study.load_har(), study.load_har(har_directory))
        stop_server(server)


def test_download_reports_checksum_mismatch_and_connection_error(server, tmp_path):
    (tmp_path / "har.zip").write_bytes(b"other")
    with pytest.raises(ValueError, match="checksum mismatch"):
        study.load_har()
    assert not list((tmp_path / "cache").iterdir())
    stop_server(server)
    with pytest.raises(ValueError, match=r"Could not download .*ConnectionError.*--data-path"):
        study.load_mnist()


def test_download_replaces_or_reports_corrupt_cached_file(server, tmp_path, har_directory):
    study.load_har()
    cached = tmp_path / "cache" / "hapt.zip"
    cached.write_bytes(b"cut")
    assert_datasets_equal(study.load_har(), study.load_har(har_directory))
    cached.write_bytes(b"cut")
    stop_server(server)
    with pytest.raises(ValueError, match=r"^The cached .*hapt.zip is corrupt"):
        study.load_har()


def test_download_distinguishes_invalid_proxy_from_checksum_mismatch(server, monkeypatch):
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", "http://")  # It names no host, so nothing is contacted.
    with pytest.raises(ValueError, match="InvalidProxyURL"):
        study.load_har()


@pytest.mark.skipif(
    not PUBLISHED_DATA_DIRECTORY.exists(), reason="needs copies of the published data"
)
def test_loaders_match_published_example_counts():
    assert [len(x) for x, _ in study.load_mnist(PUBLISHED_DATA_DIRECTORY / "mnist")] == [
        55_000,
        5_000,
        10_000,
    ]
    for name, checksum in mnist.SHA256_BY_NAME.items():
        assert (
            hashlib.sha256(
                (PUBLISHED_DATA_DIRECTORY / "mnist" / f"{name}.gz").read_bytes()
            ).hexdigest()
            == checksum
        )
    assert [len(y) for _, y in study.load_har(PUBLISHED_DATA_DIRECTORY)] == [6022, 1393, 2996]
    train, validation, test = (
        y for _, y in study.load_har(PUBLISHED_DATA_DIRECTORY / "hapt.zip", transitions=True)
    )
    non_test_labels = np.concatenate([train, validation])
    assert (len(non_test_labels), len(test), (non_test_labels < 6).sum(), (test < 6).sum()) == (
        7767,
        3162,
        7415,
        2996,
    )
