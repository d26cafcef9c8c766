import gzip
import hashlib
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from otaflsim.core.errors import InputError
from otaflsim.data import download, downloads

IMAGES = gzip.compress(struct.pack(">4I", 0x803, 10, 28, 28) + bytes(range(245)) * 32, 0)
LABELS = gzip.compress(struct.pack(">2I", 0x801, 10) + bytes(range(10)))
FILES = {
    f"{part}-{kind}-ubyte.gz": content
    for part in ("train", "t10k")
    for kind, content in [("images-idx3", IMAGES), ("labels-idx1", LABELS)]
}


class Handler(BaseHTTPRequestHandler):
    """Serves /MANNER/FILE, well or badly."""

    def do_GET(self):
        _, manner, name = self.path.split("/")
        self.server.requests.append(name)
        if manner == "silent":
            return
        content = b"<html>Sign in</html>" if manner == "wrong" else FILES[name]
        tries = self.server.requests.count(name)
        status = 404 if manner == "missing" else 503 if manner == "busy" and tries < 3 else 200
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        is_cut = manner == "cut" or (manner == "cut-once" and tries == 1)
        self.wfile.write(content[: 20 if is_cut else None])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def publish(monkeypatch, tmp_path):
    """Points mnist at a local server, and gives the list of requests."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.setattr(downloads, "_REGISTRY", tmp_path / "registry.txt")
    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.requests = []
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

    def point(manner):
        url = f"http://127.0.0.1:{server.server_port}/{manner}"
        lines = [f"mnist/{n} {hashlib.sha256(c).hexdigest()} {url}/{n}\n" for n, c in FILES.items()]
        (tmp_path / "registry.txt").write_text("".join(lines))
        return server.requests

    yield point
    server.shutdown()
    server.server_close()


def test_files_are_fetched_once(publish, cache_folder, federation):
    requests = publish("good")
    assert federation(name="mnist", clients=2, partition="iid").classes == 10
    assert download("MNIST") == cache_folder / "mnist"
    assert {file.name: file.read_bytes() for file in (cache_folder / "mnist").iterdir()} == FILES
    assert requests == list(FILES)


def test_a_damaged_copy_is_fetched_again(publish, source):
    requests = publish("good")
    checksum = source(name="mnist").checksum
    (download("mnist") / "t10k-labels-idx1-ubyte.gz").write_bytes(LABELS[:-1])
    assert source(name="mnist").checksum == checksum
    assert requests[4:] == ["t10k-labels-idx1-ubyte.gz"]


@pytest.mark.parametrize(("manner", "tries"), [("busy", 3), ("cut-once", 2)])
def test_a_passing_fault_is_retried(publish, manner, tries):
    requests = publish(manner)
    assert {file.name: file.read_bytes() for file in download("mnist").iterdir()} == FILES
    assert requests.count("train-images-idx3-ubyte.gz") == tries


@pytest.mark.parametrize(
    ("manner", "problem"),
    [("missing", "404"), ("wrong", "checksum"), ("cut", "broken"), ("silent", "closed")],
)
def test_a_failure_is_one_line_and_leaves_nothing(publish, refusal, cache_folder, manner, problem):
    publish(manner)
    message = refusal(name="mnist")
    assert problem in message.partition("(")[2] and "set data.path to a local copy" in message
    assert not list((cache_folder / "mnist").iterdir())


def test_a_shared_cache_is_readable_and_need_not_be_writable(publish, cache_folder, monkeypatch):
    publish("good")
    (cache_folder / "mnist").mkdir(parents=True)
    (cache_folder / "mnist").chmod(0o750)
    assert all(file.stat().st_mode & 0o040 for file in download("mnist").iterdir())
    monkeypatch.delattr("otaflsim.core.locks.acquire")
    assert download("mnist") == cache_folder / "mnist"


def test_what_a_killed_download_left_is_removed(publish, cache_folder):
    publish("good")
    (cache_folder / "mnist").mkdir(parents=True)
    (cache_folder / "mnist" / "tmp0a1b2c3d").write_bytes(IMAGES[:20])
    assert {file.name: file.read_bytes() for file in download("mnist").iterdir()} == FILES


def test_simultaneous_downloads_fetch_each_file_once(publish):
    requests = publish("good")
    with ThreadPoolExecutor(2) as pool:
        (folder,) = set(pool.map(download, ["mnist"] * 2))
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == FILES
    assert requests == list(FILES)


def test_a_cache_folder_that_cannot_be_made(publish, refusal, cache_folder):
    publish("good")
    cache_folder.write_text("a file")
    assert "OTAFLSIM_DATA" in refusal(name="mnist")


def test_data_sets_with_nothing_to_fetch():
    assert (download("mnist5k") / "mnist_5k.csv.gz").is_file()
    with pytest.raises(InputError, match="your own copy"):
        download("miniimagenet")
    with pytest.raises(InputError, match="did you mean 'emnist'"):
        download("emnst")


def test_the_catalogue_agrees_with_the_recorded_sources(real_data):
    rows = [line.split("\t") for line in (real_data / "sources.tsv").read_text().splitlines()]
    recorded = {row[1]: (f"md5:{row[3]}", f"sha256:{row[4]}") for row in rows}
    for line in downloads._REGISTRY.read_text().splitlines()[1:]:
        file, checksum, url = line.split()
        if not file.startswith("omniglot/"):  # the record has no row for it
            assert checksum in recorded[url] and url.endswith(file.split("/")[1])
