"""Finds whatever a mail, chat or Markdown reader might turn into a link."""

import html
import re
import unicodedata
from collections.abc import Iterator

CJK = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3"
WIDE_PUNCTUATION = "，。、；：！？（）【】「」『』《》“”«»"

# Common file endings that are not top-level domains, and those that are both.
_FILE_ENDINGS = (
    "pdf|txt|docx?|xlsx?|pptx?|odt|ods|csv|tsv|json|ya?ml|toml|ini|xml|html?|css|js|log|"
    "png|jpe?g|gif|svg|webp|mp[34]|wav|tar|gz|ics|eml"
)
_ALSO_DOMAINS = (".md", ".py", ".sh", ".rs", ".pl", ".cc", ".so", ".ps", ".tf", ".zip", ".mov")

_RUN = re.compile(rf'[^\s<>"`{WIDE_PUNCTUATION}]+')
_LINK = re.compile(
    rf"""://
      | \b(?:javascript|vbscript|data|mailto|tel|sms|https?|file):\S
      | (?<=\w)\.(?![{CJK}])[^\W\d_][\w-]
      | (?<![\d.])\d{{1,3}}(?:\.\d{{1,3}}){{3}}
      | (?<![\w/\\])[/\\]{{2,}}+[\w\[%]""",
    re.VERBOSE | re.IGNORECASE,
)
# The target of a Markdown link and an HTML attribute go on past quotes, or even line breaks.
_TARGET = re.compile(
    r"""(?<=\][(:]) \s*+ (<[^<>]* | (?:\([^\s()]*\)|[^\s)])++)
      | (?<==) \s*+ ("[^"]*|'[^']*)""",
    re.VERBOSE,
)
_FETCHED = re.compile(r"[\0- ]*+(?:https?:|[/\\]{2})", re.IGNORECASE)
_FILE = re.compile(rf"(?:\.{{0,2}}/)?(?:[\w-]++/)*+[\w.-]+\.(?:{_FILE_ENDINGS})", re.IGNORECASE)
_WORDS_BEFORE_URL = re.compile(rf"^[{CJK}]+(?=https?://)")
_ENTITY = re.compile(r"(&#[xX]?)0*([0-9A-Fa-f]{1,8};?)|&\w{2,32};")
_WIDE_DOT = re.compile(r"(?<=[A-Za-z0-9])。(?=[A-Za-z0-9])")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")


def links(text: str) -> Iterator[str]:
    """Links and mail addresses, as written and as a reader would draw them."""
    for spelling in dict.fromkeys((text, _as_drawn(text))):
        for run in _RUN.findall(spelling.replace("](", " ")):
            if not run.isalnum() and _LINK.search(run):
                link = _WORDS_BEFORE_URL.sub("", _without_punctuation(run))
                if not _FILE.fullmatch(link):
                    yield link
    for match in _TARGET.finditer(text):
        target = re.sub(r"""^["'<]|[\t\r\n]""", "", _as_drawn(match[1] or match[2]))
        if _FETCHED.match(target):
            yield target


def could_be_file(name: str) -> bool:
    """A user who writes README.md does not mean the web site of that name."""
    return name.endswith(_ALSO_DOMAINS)


def _without_punctuation(run: str) -> str:
    run = run.lstrip("([{'*_")
    link = run.rstrip(".,;:!?')]}*_")
    closes_its_own = run.startswith(")", len(link)) and link.count("(") > link.count(")")
    return link + ")" if closes_its_own else link  # as in /wiki/Go_(game)


def _as_drawn(text: str) -> str:
    text = _ENTITY.sub(_unescaped, text).replace("\\.", ".")
    if text.isascii():
        return text
    # A character at a time: normalising a long run of combining marks takes quadratic time.
    drawn = {ord(character): _drawn(character) for character in set(_NOT_ASCII.findall(text))}
    return _WIDE_DOT.sub(".", text.translate(drawn))


def _unescaped(entity: re.Match[str]) -> str:
    return html.unescape(entity[1] + entity[2] if entity[1] else entity[0])


def _drawn(character: str) -> str:
    if unicodedata.category(character) in ("Cf", "Mn"):
        return ""
    return character if character in WIDE_PUNCTUATION else unicodedata.normalize("NFKC", character)
