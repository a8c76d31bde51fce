"""The manual is true: its snippets run, its links lead somewhere, and its reference is complete."""

import inspect
import io
import json
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import PIL.Image
import pytest

import aiotensor as at
from tests.files import servers

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = (ROOT / "docs" / "api.md").read_text()


def snippets_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


SNIPPETS = {f"{page.name}-{i}": code for page in PAGES[1:] for i, code in enumerate(snippets_of(page), 1)}


def run_snippet(code, folder):
    (folder / "snippet.py").write_text(code)
    result = subprocess.run([sys.executable, "snippet.py"], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "nobody awaited" not in result.stderr
    return result.stdout


def jpeg(colour):
    PIL.Image.new("RGB", (500, 375), colour).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def shard(members):
    with tarfile.open(mode="w", fileobj=(file := io.BytesIO())) as tar:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
    return file.getvalue()


@pytest.mark.torch
@pytest.mark.slow
def test_the_readme_trains_a_model_and_then_serves_it(tmp_path, monkeypatch):
    pytest.importorskip("obstore")
    train, _, serve = snippets_of(PAGES[0])
    photos = [jpeg("yellow"), jpeg("purple")]
    with servers.WebServer() as server:
        for number in range(147):
            members = {f"{number}.jpg": photos[number % 2], f"{number}.cls": b"%d" % (number % 2)}
            server.files[f"/data/train-{number:03}.tar"] = shard(members)
        for name, value in servers.s3_options(server.server_port).items():
            monkeypatch.setenv(f"AWS_{name.upper()}", value)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        count_steps = "print(int(optimizer.state_dict()['state'][0]['step']))"
        assert [run_snippet(train + count_steps, tmp_path) for _ in range(2)] == ["1\n", "2\n"]
    (tmp_path / "photos").mkdir()
    for number in range(40):
        (tmp_path / "photos" / f"{number:02}.jpg").write_bytes(photos[number // 20])
    answers = json.loads(run_snippet(serve, tmp_path))
    assert answers == [answers[0]] * 20 + [answers[-1]] * 20


@pytest.mark.torch
@pytest.mark.slow
def test_the_readme_offloads_a_model(tmp_path):
    if not pytest.importorskip("transformers").is_torch_available():
        pytest.skip("transformers needs a newer PyTorch")
    said = run_snippet(snippets_of(PAGES[0])[1], tmp_path)
    assert said.startswith("The capital of France is the capital of the French Republic")


def marked(name):
    downloads = re.search(r'from_pretrained\("[\w-]+/', SNIPPETS[name])
    return pytest.param(name, marks=[pytest.mark.slow] if downloads else [])


@pytest.mark.parametrize("name", [marked(name) for name in SNIPPETS])
def test_a_snippet_runs(name, tmp_path):
    if re.search(r"^(import|from) torch", SNIPPETS[name], re.M):
        pytest.importorskip("torch")
    run_snippet(SNIPPETS[name], tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub("`[^`\n]*`", "", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_every_example_is_run_by_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    assert [path.name for path in (ROOT / "examples").glob("*.py") if path.stem not in tests] == []


def spelled(name, thing):
    """`name`, with the parameters and defaults of `thing` if it is a function or a class to call."""
    if not (inspect.isfunction(thing) or inspect.ismethoddescriptor(thing)):
        return name
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(thing).parameters.values()
        if parameter.name != "self"
    ]
    return name + str(inspect.Signature(parameters)).replace("'", '"')


def entries(text):
    cells = re.findall(r"^\| (.*?) \|", text, re.M)
    return {entry for cell in cells for entry in re.findall("`(.*?)`", cell)}


SECTIONS = dict(re.findall(r"^## ([\w ]+)\n(.*?)(?=^## |\Z)", REFERENCE, re.M | re.S))
CLASSES = [name for name in SECTIONS if name in at.__all__]
FUTURE = {"add_done_callback", "remove_done_callback", "get_loop", "done", "cancelled", "result", "exception"}
MAPPING = {"keys", "values", "items", "get"}


def test_the_reference_has_every_exported_name_and_no_other():
    things = {name: getattr(at, name) for name in at.__all__ if name not in CLASSES}
    constructors = {
        name: things[name].__init__ for name in ("Convert", "Image", "Mask", "Boxes", "Pad", "Tokens", "Mix")
    }
    assert not [member for name in constructors for member in dir(things[name]) if member[0] != "_"]
    others = {spelled(name, thing) for name, thing in (things | constructors).items()}
    assert entries("".join(text for name, text in SECTIONS.items() if name not in CLASSES)) == others


@pytest.mark.parametrize("name", CLASSES)
def test_the_reference_has_every_member_and_its_signature(name):
    kind = getattr(at, name)
    public = [member for member in dir(kind) if member[0] != "_" and member not in FUTURE | MAPPING]
    listed = entries(SECTIONS[name])
    assert listed - {spelled(name, kind.__init__)} == {spelled(m, getattr(kind, m)) for m in public}
