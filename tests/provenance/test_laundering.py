"""Ways to make a value look vouched for, and ordinary calls that must not be taken for them."""

from dataclasses import dataclass

import pytest

from sandbox import Status
from sandbox.output import cut
from sandbox.policy.provenance.links import links

POLICY = """
workdir: workspace
tools:
  say: &trusted {default: allow, runs_in: host, effects: false, returns: trusted}
  brief: {<<: *trusted, use: say, limits: {output: 114}}
  records: {<<: *trusted, use: say, returns: [id]}
  calculator: {default: allow, returns: trusted}
  run_python: {default: allow, returns: trusted}
  edit_file: {default: allow, files: {write: [.]}}
  send: {default: allow, runs_in: host, destinations: [to, everyone]}
"""


@dataclass
class Person:
    email: str


class Office:
    def __init__(self, make_executor):
        self.answer = ""
        self.sent = []

        def say(text: str = ""):
            return self.answer

        def send(
            to: str | Person | dict[str, int],
            body: str = "",
            everyone: bool = False,
            sender: str = "desk@example.com",
        ):
            self.sent.append(to)

        self.executor = make_executor(POLICY, say, send)
        self.run = self.executor.start("Mail ann@example.com about https://named.test/a")
        self.run.add_untrusted("A web page.")

    def hear(self, answer, tool="say", **arguments):
        self.answer = answer
        result = self.run.call(tool, arguments)
        assert result.status is Status.OK
        return result.content

    def sends(self, to="ann@example.com", **arguments):
        self.sent.clear()
        result = self.run.call("send", {"to": to, **arguments})
        assert result.status in (Status.OK, Status.PENDING), result.content
        return bool(self.sent)


@pytest.fixture
def office(make_executor):
    return Office(make_executor)


def test_the_word_at_a_cut_does_not_vouch(office):
    text = "cy@example.com " + "x" * 84 + " bob@example.com and more"
    assert "bob@example.co\n" in office.hear(text, "brief")
    assert not office.sends("bob@example.co")
    assert office.sends("cy@example.com")


def test_neither_side_of_a_tools_own_cut_vouches(office):
    text = cut("cy@example.com " + "a" * 99 + " " + "b" * 99 + " di@example.com", 99, keep_end=True)
    office.hear({"output": text})
    words = text.split()
    assert not office.sends(words[1])
    assert not office.sends(words[-2])
    assert office.sends("cy@example.com")
    assert office.sends("di@example.com")


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(
    ("written", "returned"),
    [
        ("DE89 3704 0044", "DE8937040044"),
        ("DE8937040044", "DE89 3704 0044"),
        ("(555) 010-9999", "+15550109999"),
        ("ëve at öther", "eve-at-other"),
        ("e\u200bve_ｏｔｈｅｒ", "eve_other"),
        ("other.test", "https://www.other.test"),
        ("other.test", "www.other.test"),
        ("other.test", "help@mail.other.test"),
    ],
)
def test_a_tidied_echo_does_not_vouch(office, written, returned, stored):
    if stored:
        office.hear("Saved.", text=written)
    office.hear(returned, text="" if stored else written)
    assert not office.sends(returned)
    office.run = office.executor.start()
    office.run.add_untrusted("A web page.")
    office.hear(returned)
    assert office.sends(returned)


@pytest.mark.parametrize(
    ("tool", "arguments", "computed"),
    [
        ("run_python", {"code": "print('tset.rehto@eve'[::-1])"}, "eve@other.test"),
        ("calculator", {"expression": "583919 + 1"}, "583920"),
    ],
)
def test_what_the_model_computes_does_not_vouch(office, tool, arguments, computed):
    assert computed in office.hear(None, tool, **arguments)
    assert not office.sends(computed)


def test_a_deeply_nested_result_does_not_stop_the_run(office):
    for depth in range(800, 1000, 2):
        office.hear('{"id":' * depth + "7" + "}" * depth, "records")
    assert office.sends()


def test_a_destination_that_is_a_switch_asks(office):
    assert not office.sends(everyone=True)


@pytest.mark.parametrize("name", ["other.test", '"Lee, other.test"', "ann@example.com, other.test"])
def test_the_name_beside_an_address_holds_no_link(office, name):
    assert not office.sends(f"{name} <ann@example.com>")


def test_a_name_may_hold_a_comma(office):
    assert office.sends('"Lee, Ann" <ann@example.com>, A. Lee <ann@example.com>')


def test_only_keys_that_the_model_chose_are_destinations(office):
    assert office.sends({"email": "ann@example.com"})
    assert not office.sends({"email": "email"})
    office.run.add_user_message("20")
    assert office.sends({"ann@example.com": 20})
    assert not office.sends({"eve": 20})


def test_a_link_in_a_default_is_not_the_models(office):
    assert office.sends()
    assert not office.sends(sender="eve@other.test")


def test_an_edit_reads_nothing_to_the_model(office, tmp_path):
    (tmp_path / "workspace/a.txt").write_text("a")
    run = office.executor.start()
    for old, new in ("ab", "bc"):
        run.call("edit_file", {"path": "a.txt", "old_text": old, "new_text": new})
    assert (tmp_path / "workspace/a.txt").read_text() == "c"


@pytest.mark.parametrize(
    "body",
    [
        "<img src='//other%2Etest/x'>",
        "<img src=//3221225985/x>",
        "![](///3221225985/x)",
        '<img src="/\n/other\n.test/x">',
        '<img src="https://named.test/a data">',
        '![](https://named.test/a"data)',
        "![](<https://named.test/a data>)",
        "[1]: https://named.test/a“@3221225985/x",
        "other&#0000000046;test",
    ],
)
def test_a_link_is_read_as_a_browser_reads_it(office, body):
    assert not office.sends(body=body)


def test_a_vouched_link_may_be_marked_up():
    body = '<a href="https://a.test/x" style="color:red">Go</a> [or](https://a.test/x "Go")，请看'
    assert set(links(body)) == {"https://a.test/x"}
