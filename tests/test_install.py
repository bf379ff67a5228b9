"""A bare install does the main job, outside the checkout and with its environment off PATH."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

pytestmark = pytest.mark.full


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory, pytestconfig):
    """The working tree, committed to a repository of its own."""
    root, copy = pytestconfig.rootpath, tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=root)
    for name in filter(None, listed.split("\0")):
        if os.path.lexists(root / name):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(root / name, copy / name, follow_symlinks=False)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for step in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "test"]:
        run(*git, *step, cwd=copy)
    return copy


def wheel(repository, folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", repository, cwd=folder)
    (path,) = folder.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(path).namelist() if ".dist-info/" not in name}
    sources = {str(file.relative_to(repository)) for file in repository.glob("graphshard/**/*.py")}
    passes = repository.glob("passes/**/*.py")
    sources |= {f"graphshard/{file.relative_to(repository)}" for file in passes}
    templates = repository.glob("graphshard/report/templates/*")
    sources |= {str(file.relative_to(repository)) for file in templates}
    assert packed >= sources | {"graphshard/py.typed"}
    assert all(name.startswith("graphshard/") for name in packed)
    return path


def git_url(repository, folder):
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("requirement", [wheel, git_url])
def test_installs_and_does_the_main_job(requirement, repository, corpus, tmp_path):
    run(sys.executable, "-m", "venv", "bare env", cwd=tmp_path)
    pip, graphshard = (tmp_path / "bare env" / "bin" / name for name in ("pip", "graphshard"))
    run(pip, "install", "--no-compile", requirement(repository, tmp_path), cwd=tmp_path)
    assert "torch" not in run(pip, "list", "--format=freeze", cwd=tmp_path)

    model, inputs = corpus("minilm") / "model.onnx", corpus("minilm") / "inputs_odd.npz"
    run(graphshard, "rewrite", model, "out.onnx", "--mesh", "tp=2", "--strict", cwd=tmp_path)
    run(graphshard, "run", "out.onnx", "--inputs", inputs, "--outputs", "out.npz", cwd=tmp_path)
    assert (tmp_path / "out.npz").exists()
    assert "OK" in run(graphshard, "verify", model, "out.onnx", cwd=tmp_path)
