from html.parser import HTMLParser

import pandas as pd
import pytest
from IPython.core.formatters import DisplayFormatter

from agent_sandbox import Display, ErrorInfo, OutputFile, Result

HOSTILE = [
    "<script>alert(1)</script>x",
    "<img src=x onerror=alert(1)>x",
    '<td onclick="alert(1)" colspan="2 onclick=alert(1)">x',
    "<a href='javascript:alert(1)'>x</a>",
    "</div></pre><svg onload=alert(1)>x",
    "<<b>img src=x onerror=alert(1)<b>>",
    "<scr<script></script>ipt>alert(1)</script",
    '"><iframe srcdoc="x',
]


def shown(**fields):
    return DisplayFormatter().format(Result(**fields))[0]


def test_a_table_stands_in_for_its_text():
    frame = pd.DataFrame({"price": [3.5]})
    table = Display(mime="text/html", data=frame._repr_html_().encode())
    bundle = shown(text=f"hello\n{frame!r}", value=repr(frame), displays=[table])
    assert bundle["text/plain"] == f"hello\n{frame!r}"
    page = bundle["text/html"]
    assert ">hello</pre>" in page
    assert "<td>3.5</td>" in page
    assert (page.count("price"), page.count("vertical-align")) == (1, 0)


def test_plots_errors_and_files_show():
    bundle = shown(
        status="timeout",
        error=ErrorInfo(name="Timeout", message="Too slow."),
        displays=[Display(mime="image/png", data=b"png")],
        files=[OutputFile(path="/outputs/a.csv", size=3)],
    )
    assert bundle["text/plain"] == "Timeout: Too slow.\n/outputs/a.csv (3 bytes)"
    assert '<img src="data:image/png;base64,cG5n">' in bundle["text/html"]
    assert shown(status="error", exit_code=3)["text/plain"] == "Exit code 3"


def test_long_output_is_cut_and_says_so():
    text = shown(text="x" * 1_000_000)["text/plain"]
    assert len(text) < 21_000
    assert "980000 characters are not shown" in text


@pytest.mark.parametrize("markup", HOSTILE)
def test_nothing_of_a_guests_becomes_active_markup(markup):
    mimes = ["text/html", "image/svg+xml", "text/markdown", "application/javascript", markup]
    bundle = shown(
        status="error",
        text=markup,
        error=ErrorInfo(name=markup, traceback=markup),
        notes=[markup],
        files=[OutputFile(path=markup, size=1)],
        displays=[Display(mime=mime, data=markup.encode()) for mime in mimes],
    )
    assert set(bundle) == {"text/plain", "text/html"}
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda name, attributes: tags.append((name, dict(attributes)))
    parser.feed(bundle["text/html"])
    allowed = {"div": {"class"}, "pre": {"style"}, "img": {"src"}, "td": {"colspan"}, "b": set()}
    assert {name for name, _ in tags} <= allowed.keys()
    assert all(attributes.keys() <= allowed[name] for name, attributes in tags)
    [picture] = [attributes["src"] for name, attributes in tags if name == "img"]
    assert picture.startswith("data:image/svg+xml;base64,")
    assert bundle["text/html"].count("</div>") == 1
