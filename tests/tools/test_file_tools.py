"""The file tools on files as people save them."""

import base64
import os

import pytest

from sandbox.errors import PolicyError

TOOLS = ("read_file", "list_files", "search_files", "write_file", "edit_file", "delete_file")
FREE = "".join(f"  {name}: {{default: allow, after_untrusted: allow}}\n" for name in TOOLS)
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)


@pytest.fixture
def put(tmp_path):
    def write(files):
        for name, data in files.items():
            (path := tmp_path / "workspace" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data if isinstance(data, bytes) else data.encode())

    return write


@pytest.fixture
def call(make_executor):
    run = make_executor(f"workdir: workspace\nfiles: {{write: [.]}}\ntools:\n{FREE}").start()
    return lambda name, **arguments: run.call(name, arguments)


def test_edits_and_searches_keep_to_a_files_encoding(call, put, tmp_path):
    samples = {
        "utf-16-le": "\ufeffitem;count\r\nthé;3\r\n",
        "utf-16-be": "\ufeffitem;count\r\nthé;3\r\n",
        "utf-8": "\ufeffitem;count\nthé;3\n",
        "cp1252": "Größe;Straße für die Bäckerei\nKäse und Brötchen für Müller;3\n",
        "gb18030": "商品名称;库存数量，请在月底之前核对\n我们的绿茶和红茶都已经到货了;3\n",
        "shift_jis": "商品の名前と在庫の数です\nお茶がもうすぐなくなります;3\n",
    }
    for encoding, text in samples.items():
        put({encoding: text.encode(encoding)})
        line = text.splitlines()[1]
        assert call("read_file", path=encoding, start_line=2).value.startswith(line)
        assert call("search_files", path=encoding, pattern=";3$").value == [f"{encoding}:2:{line}"]
        assert call("edit_file", path=encoding, old_text=line, new_text=f"{line}0").status == "ok"
        saved = (tmp_path / "workspace" / encoding).read_bytes()
        assert saved == text.replace(";3", ";30").encode(encoding)
    assert "is a guess" in call("read_file", path="cp1252").value
    assert "has no '茶'" in call("edit_file", path="cp1252", old_text=";3", new_text="茶").content


def test_pictures_come_as_media_and_other_binaries_are_refused(call, put):
    put({"chart": PNG, "data.bin": bytes(range(256)) * 20})
    [media] = call("read_file", path="chart").media
    assert (media.mime, media.data) == ("image/png", PNG)
    assert "is not text" in call("read_file", path="data.bin").content


def test_names_that_a_model_cannot_type(call, put, tmp_path):
    saved = ["re\u0301sume\u0301/cafe\u0301", "at 9\u202fAM.txt", os.fsdecode(b"caf\xe9.txt")]
    put(dict.fromkeys([*saved, "secret"], "old"))
    for typed, name in zip(["résumé/café", "at 9 AM.txt", "caf\\xe9.txt"], saved, strict=True):
        assert call("read_file", path=typed).value == "old"
        call("write_file", path=typed, content="new")
        assert (tmp_path / "workspace" / name).read_text() == "new"
    assert "caf\\xe9.txt" in call("list_files").value
    assert call("read_file", path="ｓecret").status == "error"


def test_a_missing_file_suggests_a_near_name(call, put):
    put({"README.md": "", "source/main.py": ""})
    assert "mean 'README.md'?" in call("read_file", path="readme.md").content
    assert "mean 'source/main.py'?" in call("delete_file", path="source/mian.py").content
    assert "mean 'source'?" in call("list_files", path="sources/deep").content


def test_listing_and_searching_pass_over_what_git_ignores(call, put):
    ignored = ["build/a.py", "env/a.py", "src/made.py", "web/node_modules/a.py", ".git/a.py"]
    put(dict.fromkeys([*ignored, "src/a.py", "src/keep_made.py", "src/a.txt"], "x\nneedle\n"))
    put({".gitignore": "/build/\n*made.py\n[\n", "src/.gitignore": "!keep*", "env/pyvenv.cfg": "a"})
    assert call("list_files", pattern="*.py").value == ["src/a.py", "src/keep_made.py"]
    assert call("list_files", path="src", pattern="*.py").value == ["a.py", "keep_made.py"]
    assert call("list_files", path="build", pattern="*.py").value == ["a.py"]
    found = call("search_files", pattern="(?i)NEE", names="a.*").value
    assert found == ["src/a.py:2:needle", "src/a.txt:2:needle"]


def test_a_search_is_bounded_and_says_so(call, put):
    put({"many": "hit\n" * 500, "long": "x" * 50_000 + "far" + "x" * 50_000})
    put({".gitignore": "*a" * 30 + "*b", "a" * 200: ""})  # slow to match
    assert call("search_files", pattern="hit").value[-1].startswith("[Cut at 200 matches")
    [line] = call("search_files", pattern="far").value
    assert "far" in line
    assert len(line) < 400
    assert "not a regular expression" in call("search_files", pattern="(").content


@pytest.mark.parametrize("isolation", ["kernel", "process"])
def test_a_search_shows_nothing_hidden(isolation, make_executor, put, tmp_path):
    put({".env": "canary", "a/.env": "canary", "plain": "canary", "../outside": "canary"})
    (tmp_path / "workspace/link").symlink_to("../outside")
    policy = (
        "workdir: workspace\nfiles: {read: [.], hide: ['**/.env']}\ntools: {search_files: allow}"
    )
    run = make_executor(policy, isolation=isolation).start()
    assert run.call("search_files", {"pattern": "canary"}).value == ["plain:1:canary"]


def test_a_granted_file_may_be_missing(make_executor, put):
    run = make_executor(f"workdir: workspace\nfiles: {{write: [a.txt]}}\ntools:\n{FREE}").start()
    assert "no file" in run.call("read_file", {"path": "a.txt"}).content
    assert "was deleted" in run.call("write_file", {"path": "a.txt", "content": ""}).content
    put({"a.txt": "back"})
    assert run.call("read_file", {"path": "a.txt"}).value == "back"
    with pytest.raises(PolicyError, match="does not exist"):
        make_executor("files: {read: [folder]}\ntools: {read_file: allow}")
