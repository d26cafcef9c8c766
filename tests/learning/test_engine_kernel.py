"""The compiled convolution and pooling against torch's."""

import os
import platform
import re
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import otaflsim
from otaflsim.core import native
from otaflsim.core.keys import Key
from otaflsim.learning.engine import Engine
from otaflsim.learning.engine.conv_pool import kernel_for
from otaflsim.learning.parts import Features

needs_compiler = pytest.mark.skipif(
    not shutil.which(os.environ.get("CC", "cc")), reason="needs a C compiler"
)


@pytest.fixture
def unbuilt(tmp_path, monkeypatch):
    """An empty cache folder, and no kernel loaded."""
    monkeypatch.setattr(native, "user_cache_path", lambda name: tmp_path)
    monkeypatch.setattr(native, "_reported", set())
    kernel_for.cache_clear()
    native._load.cache_clear()
    yield tmp_path / "kernels"
    kernel_for.cache_clear()
    native._load.cache_clear()


def by_torch(x, w, bias, padding):
    images = x.movedim(-1, 1).chunk(len(w))
    y = [functional.conv2d(*each, padding=padding) for each in zip(images, w, bias, strict=True)]
    return functional.max_pool2d(torch.cat(y), 2).movedim(1, -1)


def check(image, filters, padding, samples):
    """Small integers make every sum exact, and many windows tie."""
    generator = Key(0).torch()

    def draw(*shape):
        return torch.randint(-2, 3, shape, generator=generator).float().requires_grad_()

    inputs = x, w, _ = draw(2 * samples, *image), draw(2, *filters), draw(2, filters[0])
    kernel = kernel_for(image, filters, padding)
    g, directions = draw(len(x), *kernel.pooled), [draw(*each.shape) for each in inputs]
    results = []
    for y in (kernel(*inputs), by_torch(*inputs, padding)):
        first = torch.autograd.grad(y, inputs, g, create_graph=True)
        results.append([y, *first, *torch.autograd.grad(first, (x, w, g), directions)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@needs_compiler
@pytest.mark.parametrize(
    ("image", "filters", "padding", "samples"),
    [
        ((28, 28, 1), (16, 1, 5, 5), (0, 0), 9),
        ((12, 12, 16), (32, 16, 5, 5), (0, 0), 4),
        ((32, 32, 3), (16, 3, 5, 5), (0, 0), 3),
        ((9, 14, 3), (5, 3, 2, 3), (1, 0), 17),
        ((7, 5, 50), (37, 50, 3, 3), (1, 2), 5),
        ((2, 2, 1), (1, 1, 1, 1), (0, 0), 1),
    ],
)
def test_two_derivatives_equal_torch(image, filters, padding, samples):
    check(image, filters, padding, samples)


@needs_compiler
@pytest.mark.skipif(platform.machine() != "x86_64", reason="uses x86 compiler flags")
@pytest.mark.parametrize("flag", ["-mno-avx512f", "-mno-avx"])
def test_narrower_vectors(flag, unbuilt, monkeypatch):
    monkeypatch.setattr(native, "_FLAGS", (*native._FLAGS, flag))
    check((9, 8, 7), (19, 7, 3, 3), (1, 1), 9)


@needs_compiler
@pytest.mark.parametrize("row", range(6))
def test_nan_reaches_the_same_outputs(row):
    x, w, bias = torch.ones(2, 9, 14, 3), torch.ones(2, 5, 3, 2, 3), torch.zeros(2, 5)
    x[0, row, row + 2, 1] = w[1, 3, 0, 1, 1] = torch.nan
    y = kernel_for((9, 14, 3), (5, 3, 2, 3), (1, 0))(x, w, bias)
    torch.testing.assert_close(y[0], by_torch(x, w, bias, (1, 0))[0], equal_nan=True)
    assert y[1].isnan().all(dim=(0, 1)).tolist() == [False, False, False, True, False]


def run(engine, x, *, training=True):
    weights, buffers = engine.weights()[None], engine.buffers()[None]
    return engine.forward(weights, x, [len(x)], buffers=buffers, training=training, keys=[Key(0)])


def assert_engine_is_right(*, compiled, dtype=torch.float32, training=True):
    """Returns the route taken."""
    model = nn.Sequential(nn.Conv2d(1, 2, 3, bias=False), nn.MaxPool2d(2)).to(dtype)
    engine = Engine(model, compiled=compiled)
    x = torch.randn(3, 1, 6, 6, generator=Key(0).torch(), dtype=dtype)
    torch.testing.assert_close(run(engine, x, training=training), model(x))
    return engine.convolution


@needs_compiler
def test_a_kernel_is_built_on_request_and_once(unbuilt):
    assert assert_engine_is_right(compiled=False) == "torch"
    assert not unbuilt.exists()
    assert assert_engine_is_right(compiled=True) == "compiled"
    (library,) = unbuilt.iterdir()
    built = library.stat().st_ino
    kernel_for.cache_clear()
    native._load.cache_clear()
    assert_engine_is_right(compiled=True)
    assert [path.stat().st_ino for path in unbuilt.iterdir()] == [built]


@needs_compiler
@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 3], lambda b: b[:99] + bytes(len(b) - 99)]
)
def test_a_damaged_library_is_rebuilt(damage, unbuilt, monkeypatch):
    with monkeypatch.context() as patch:  # a library that is loaded must not be changed
        patch.setattr(native.ctypes, "CDLL", str)
        library = Path(kernel_for((6, 6, 1), (2, 1, 3, 3), (0, 0)).library)
    whole = library.read_bytes()
    library.write_bytes(damage(whole))
    kernel_for.cache_clear()
    native._load.cache_clear()
    assert assert_engine_is_right(compiled=True) == "compiled"
    assert whole in [path.read_bytes() for path in unbuilt.iterdir()]


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [
        ("no-such-compiler", "no-such-compiler: No such file"),
        ("false", "false failed: exit status 1"),
        ("true", "true wrote no library"),
        ('cc "', "is not a command"),
        ("", "is not a command"),
        pytest.param("cc -Dfloat=!", "cc failed: .*error", marks=needs_compiler),
    ],
)
def test_torch_takes_over_and_that_is_said_once(compiler, reason, unbuilt, monkeypatch, capsys):
    monkeypatch.setenv("CC", compiler)
    assert [assert_engine_is_right(compiled=True) for _ in "ab"] == ["torch"] * 2
    assert len(re.findall(f"{reason}.*CC, or set compiled = false", capsys.readouterr().err)) == 1
    assert not unbuilt.exists()


@needs_compiler
def test_a_cache_that_cannot_be_written_is_named(unbuilt, capsys):
    unbuilt.write_text("a file")
    assert assert_engine_is_right(compiled=True) == "torch"
    assert re.search("kernels: File exists.*XDG_CACHE_HOME", capsys.readouterr().err)


def test_nothing_is_said_where_the_kernel_would_not_train(unbuilt, monkeypatch, capsys):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert assert_engine_is_right(compiled=False) == "torch"
    assert assert_engine_is_right(compiled=True, dtype=torch.float64) == "torch"
    assert assert_engine_is_right(compiled=True, training=False) == "torch"
    engine = Engine(nn.Sequential(nn.Conv2d(1, 2, 3), nn.AvgPool2d(2)))
    run(engine, torch.ones(3, 1, 6, 6))
    assert engine.convolution is None and not capsys.readouterr().err


@needs_compiler
def test_a_pass_through_the_body_alone_counts():
    engine = Engine(
        nn.Sequential(nn.Conv2d(1, 2, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 2))
    )
    x = torch.ones(3, 1, 6, 6)
    assert engine.convolution is None
    run(Features(engine, x).body, x)
    assert engine.convolution == "compiled"


def test_a_run_without_a_compiler_says_so_once_and_equals_an_uncompiled_one(
    unbuilt, monkeypatch, capsys
):
    monkeypatch.setenv("CC", "no-such-compiler")
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 2))
    x, y = torch.randn(8, 1, 6, 6, generator=Key(0).torch()), torch.arange(8) % 2

    def trained(**changes):
        config = {"rounds": 2, "device": "cpu", **changes}
        return otaflsim.run(config, model=model, clients=[(x, y, x, y)] * 2).model[0].weight

    weight = trained()
    assert capsys.readouterr().err.count("kernel is unavailable") == 1
    torch.testing.assert_close(weight, trained(compiled=False))
