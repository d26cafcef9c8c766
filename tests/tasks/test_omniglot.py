"""Omniglot, on files whose grey level tells the character and the drawing."""

import hashlib
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import torch
from PIL import Image

import otaflsim

SETS = "images_background", "images_evaluation"
TABLE = {"clients": 12, "new_clients": 4, "ways": 3, "shots": 5}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("omniglot")
    for number in range(10):  # alphabets share the names of their characters
        own = root / SETS[number // 6] / f"alphabet{number // 2}" / f"character{number % 2}"
        own.mkdir(parents=True)
        for drawing in range(20):
            Image.new("L", (35, 35), 20 * number + drawing).save(own / f"{drawing:02}.png")
    return root


def levels(clients):
    return torch.stack([own.x[:, 0, 0, 0].long() for own in clients])


def test_tasks_keep_characters_and_drawings_apart(federation, folder):
    data = federation("omniglot", path=folder, **TABLE, validation_fraction=0.4)
    parts = data.train, data.validation, data.test, data.new_train, data.new_test
    assert [len(part[0]) for part in parts] == [9, 6, 45, 9, 45] and data.classes == 3
    drawings = [set(levels(part).flatten().tolist()) for part in parts]
    assert len(set.union(*drawings)) == sum(map(len, drawings))
    assert max(set.union(*drawings[:3])) < 120 <= min(set.union(*drawings[3:]))
    for group in (parts[:3], parts[3:]):
        characters = levels(group[0])[:, :3] // 20
        assert all(len(set(row)) == 3 for row in characters.tolist())
        assert len(characters.unique(dim=0)) > 1
        for part in group:
            labels = torch.stack([own.y for own in part])
            assert labels.eq(torch.arange(len(part[0])) % 3).all()
            assert (levels(part) // 20).equal(characters.gather(1, labels))


def test_a_download_is_the_same_data_as_a_folder(federation, folder, tmp_path, monkeypatch):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    server = HTTPServer(("127.0.0.1", 0), handler)
    lines = []
    for name in SETS:
        shutil.make_archive(tmp_path / name, "zip", folder, name)
        digest = hashlib.md5((tmp_path / f"{name}.zip").read_bytes()).hexdigest()
        url = f"http://127.0.0.1:{server.server_port}/{name}.zip"
        lines.append(f"omniglot/{name}.zip md5:{digest} {url}\n")
    (tmp_path / "registry.txt").write_text("".join(lines))
    monkeypatch.setattr("otaflsim.data.downloads._REGISTRY", tmp_path / "registry.txt")
    monkeypatch.setenv("OTAFLSIM_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with server:
        try:
            fetched = federation("omniglot", **TABLE)
        finally:
            server.shutdown()
    local = federation("omniglot", path=folder, **TABLE)
    assert fetched.checksum == local.checksum
    assert levels(fetched.new_test).equal(levels(local.new_test))


def test_bad_copies_are_refused(federation, folder, tmp_path):
    def refused(path, message, **table):
        with pytest.raises(otaflsim.InputError, match=message):
            federation("omniglot", path=path, **TABLE | table)

    refused(tmp_path / "absent", "data.path.*does not exist")
    refused(folder / SETS[0], "has no images_background")
    refused(folder, "data.ways: images_evaluation has only 4", ways=5)
    refused(folder, "data.shots: 1 leaves nothing", shots=1, validation_fraction=0.2)
    (tmp_path / "a.zip").write_text("no archive")
    refused(tmp_path / "a.zip", "cannot be read")
    copy = shutil.copytree(folder, tmp_path / "copy")
    before, file = federation("omniglot", path=copy, **TABLE).checksum, next(copy.rglob("00.png"))
    Image.new("L", (35, 35), 255).save(file)
    assert federation("omniglot", path=copy, **TABLE).checksum != before
    file.unlink()
    refused(copy, "has 19 drawings")
