"""The default image: pandas, matplotlib and PIL."""

import ast
import json
import struct

import pytest

from agent_sandbox import Image


def png_sizes(result):
    assert result.ok, result.text
    images = [display.data for display in result.displays if display.mime == "image/png"]
    assert all(image.startswith(b"\x89PNG\r\n\x1a\n") for image in images)
    return [struct.unpack(">II", image[16:24]) for image in images]


def test_the_heavy_libraries_are_already_imported(notebook):
    code = "import sys; [m in sys.modules for m in ('numpy', 'pandas', 'matplotlib.pyplot')]"
    assert notebook.run_code(code).value == "[True, True, True]"


def test_pandas_reads_an_input_and_writes_an_output(make_sandbox, tmp_path):
    sandbox = make_sandbox(
        image=Image(), inputs={"s.csv": b"k,v\na,1\nb,2\na,3\n"}, outputs=tmp_path
    )
    result = sandbox.run_code(
        "import pandas as pd; sums = pd.read_csv('/inputs/s.csv').groupby('k').v.sum()\n"
        "sums.to_excel('/outputs/s.xlsx'); sums.to_dict()",
        timeout=300,
    )
    assert result.text == "{'a': 4, 'b': 2}"
    assert (tmp_path / "s.xlsx").read_bytes().startswith(b"PK")


def test_numpy_draws_differ_between_sandboxes(make_sandbox):
    draw = "import numpy, random; numpy.random.rand(), random.random()"
    first, second = (
        ast.literal_eval(make_sandbox(image=Image()).run_code(draw).value) for _ in "ab"
    )
    assert first[0] != second[0]
    assert first[1] != second[1]


@pytest.mark.parametrize(
    "code",
    ["plt.plot([1, 2]); plt.show()", "plt.plot([1, 2])", "figure, axes = plt.subplots(); figure"],
)
def test_a_plot_arrives_once(notebook, code):
    result = notebook.run_code(f"import matplotlib.pyplot as plt; {code}")
    assert (len(png_sizes(result)), result.stderr) == (1, "")
    assert notebook.run_code("1").displays == []


def test_each_figure_arrives_in_order_and_bounded_in_size(notebook):
    result = notebook.run_code(
        "import matplotlib.pyplot as plt\n"
        "plt.figure(figsize=(1, 1)).text(0, 0, 'a'); plt.figure()\n"
        "plt.figure(figsize=(60, 2)).subplots().axis('off')"
    )
    small, wide = png_sizes(result)
    assert small[0] < 200 < wide[0] <= 2000


def test_a_plot_made_before_an_error_still_arrives(notebook):
    result = notebook.run_code("import matplotlib.pyplot as plt; plt.plot([1]); 1/0")
    assert (result.error.name, len(result.displays)) == ("ZeroDivisionError", 1)


def test_a_title_that_no_font_can_draw_gets_one_line(notebook):
    result = notebook.run_code(
        "import matplotlib.pyplot as plt; plt.title('销量'); plt.tight_layout()"
    )
    assert len(png_sizes(result)) == 1
    assert result.stderr == "[No font here can draw 量销: label the plot in English.]\n"


def test_a_title_is_drawn_with_any_font_that_has_its_characters(notebook):
    # A font with a solid square for each character stands in for a real CJK font.
    notebook.run_code(
        """
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
pen = TTGlyphPen(None)
pen.moveTo((0, 0)); pen.lineTo((0, 900)); pen.lineTo((900, 900)); pen.lineTo((900, 0)); pen.closePath()
font, square = FontBuilder(1000, isTTF=True), pen.glyph()
font.setupGlyphOrder(['.notdef', 'square'])
font.setupCharacterMap({ord(c): 'square' for c in '图表'})
font.setupGlyf({'.notdef': TTGlyphPen(None).glyph(), 'square': square})
font.setupHorizontalMetrics({'.notdef': (900, 0), 'square': (900, 0)})
font.setupHorizontalHeader(ascent=900, descent=0)
font.setupNameTable({'familyName': 'Squares', 'styleName': 'Regular'})
font.setupOS2(); font.setupPost(); font.save('/tmp/squares.ttf')
import matplotlib.font_manager; matplotlib.font_manager.fontManager.addfont('/tmp/squares.ttf')
"""
    )
    result = notebook.run_code(
        "import matplotlib.pyplot as plt; plt.figure().text(0, 0, '图表', size=60);"
    )
    assert result.stderr == ""
    notebook.files.write("title.png", result.displays[0].data)
    assert float(notebook.run_code("float(plt.imread('title.png')[..., 0].mean())").value) < 0.5


@pytest.mark.parametrize("use", ["image", "image.show()", "display(image)"])
def test_a_pil_image_arrives_as_png(notebook, use):
    result = notebook.run_code(f"import PIL.Image; image = PIL.Image.new('CMYK', (30, 20)); {use}")
    assert png_sizes(result) == [(30, 20)]


def test_a_wide_data_frame_hides_no_column(notebook):
    result = notebook.run_code(
        "import pandas as pd\n"
        "values = [float('nan'), float('inf'), pd.Timestamp('2024-01-02')]\n"
        "pd.DataFrame({f'column_{n}': [values[n % 3]] for n in range(30)})"
    )
    shown = result.render()
    assert all(f"column_{n}" in shown for n in range(30))
    assert all(text in shown for text in ("NaN", "inf", "2024-01-02"))
    assert "..." not in result.value
    assert json.loads(result.model_dump_json())["displays"][0]["mime"] == "text/html"
