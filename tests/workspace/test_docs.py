import pytest

from tests.agent.conftest import serve  # noqa: F401
from tests.agent.server import call, calls, say
from tests.examples.test_docs import blocks, output


@pytest.mark.slow
def test_the_guide(tmp_path, serve):  # noqa: F811
    model = serve(
        calls(call("edit_file", path="sum.py", old_text="-", new_text="+")),
        calls(call("run_command", argv=["git", "commit", "-am", "Add"])),
        say("Done."),
    )
    script = "".join(blocks("docs/guide-repository.md", "sh"))
    printed = output(tmp_path, "sh", "-ec", script, env=model.env)
    for text in ("-1\\n", "+print(2 + 3)", "Applied 1 file", "Put back 1 file", " Add\n"):
        assert text in printed
    assert (tmp_path / "calc/sum.py").read_text() == "print(2 - 3)\n"


def test_the_guides_policy_for_data(project):
    [policy] = blocks("docs/guide-repository.md", "yaml")
    run = project.write({"policy.yaml": policy, "in.txt": "1 2"}).start()
    run.call("run_python", {"code": "numbers = open('in.txt').read().split()"})
    run.call("run_python", {"code": "with open('out.txt', 'w') as f: f.write(numbers[1])"})
    assert (run.changes.apply(), project.read("out.txt")) == (["out.txt"], "2")


def test_the_python_example(project):
    project.write({"policy.yaml": blocks("docs/workspaces.md", "yaml")[0]})
    assert "+Hello" in output(project.root, "python", "-c", *blocks("docs/workspaces.md", "python"))
    assert project.read("notes.txt") == "Hello\n"
