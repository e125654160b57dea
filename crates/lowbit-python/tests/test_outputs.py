"""Tests which existing files the outputs of the Python package replace."""

import contextlib
import shutil
import stat

import lowbit
import pytest
from conftest import FIXTURES_DIRECTORY


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    shutil.copyfile(FIXTURES_DIRECTORY / "splat/cases/input.png", directory / "photo.png")
    shutil.copytree(FIXTURES_DIRECTORY / "splat/model", directory / "model")
    return directory


@pytest.fixture(scope="module")
def splats(input_directory):
    # The inputs are relative paths, and the tests run in another directory.
    with contextlib.chdir(input_directory):
        return lowbit.splat("photo.png", model="model", gaussians=32, steps=1)


@pytest.mark.parametrize("method_name, file_name", [("save", "notes.ply"), ("save_preview", "notes.png")])
def test_file_of_another_kind_needs_force_and_keeps_its_mode(splats, tmp_path, method_name, file_name):
    save_file = getattr(splats, method_name)
    path = tmp_path / file_name
    path.write_text("notes")
    path.chmod(0o600)

    with pytest.raises(lowbit.Error, match="force=True"):
        save_file(path)
    assert path.read_text() == "notes"

    save_file(path, force=True)
    save_file(path)
    assert path.read_bytes().startswith((b"ply", b"\x89PNG"))
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("input_name", ["photo.png", "model/denoiser.safetensors"])
def test_input_is_never_replaced(splats, input_directory, input_name):
    path = input_directory / input_name
    contents = path.read_bytes()
    with pytest.raises(lowbit.Error, match="over or into the input"):
        splats.save_preview(path, force=True)
    assert path.read_bytes() == contents
