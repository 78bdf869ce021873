"""A model gets each picture as a viewer would show it."""

import io

import PIL.Image
import pytest

from agent_sandbox import Image, Policy, Sandbox

SETUP = """
import matplotlib.pyplot as plt, numpy as np, PIL.Image
from IPython.display import Image, display
noise = np.random.default_rng(0).integers(0, 255, (1500, 2400, 3), dtype="uint8")
"""


@pytest.fixture(scope="module")
def picture_of(backend):
    def run(code):
        result = sandbox.run_code(code)
        assert (result.status, result.state_lost) == ("ok", False), result.text
        (display,) = result.displays
        picture = PIL.Image.open(io.BytesIO(display.data))
        assert display.mime == picture.get_format_mimetype()
        assert display.mime in ("image/png", "image/jpeg")
        assert len(display.data) < 2 * 2**20
        assert max(picture.size) <= 2000
        return picture.convert("RGBA")

    with Sandbox(Policy(memory_mb=512, timeout=600), image=Image(), backend=backend) as sandbox:
        sandbox.run_code(SETUP)
        yield run


@pytest.mark.parametrize("show", ["PIL.Image.open('photo.jpg')", "display(Image('photo.jpg'))"])
def test_a_large_photo_is_scaled(picture_of, show):
    picture = picture_of(f"PIL.Image.fromarray(noise).save('photo.jpg', quality=95); {show}")
    assert picture.width / picture.height == pytest.approx(1.6, abs=0.01)
    assert picture.width >= 1000


@pytest.mark.parametrize("show", ["PIL.Image.open('turned.jpg')", "Image('turned.jpg')"])
def test_a_photo_is_turned_as_its_camera_recorded(picture_of, show):
    code = "exif = PIL.Image.Exif(); exif[0x0112] = 6\n"
    code += f"PIL.Image.new('RGB', (40, 20)).save('turned.jpg', exif=exif); {show}"
    assert picture_of(code).size == (20, 40)


@pytest.mark.parametrize(("ink", "paper"), [(0, 255), (255, 64)])
def test_what_is_transparent_gets_a_colour_on_which_the_rest_shows(picture_of, ink, paper):
    picture = picture_of(
        f"a = PIL.Image.new('RGBA', (2, 1)); a.putpixel((0, 0), ({ink},) * 3 + (255,)); a"
    )
    assert [picture.getpixel((x, 0)) for x in (0, 1)] == [(v, v, v, 255) for v in (ink, paper)]


@pytest.mark.parametrize("values", ["[[0, 32896, 65535]], 'uint16'", "[[0, 0.502, 1]], 'float32'"])
def test_more_than_8_bits_are_scaled_and_not_clipped(picture_of, values):
    picture = picture_of(f"PIL.Image.fromarray(np.array({values}))")
    assert [picture.getpixel((x, 0))[0] for x in range(3)] == [0, 128, 255]


def test_a_value_that_is_no_number_does_not_blacken_the_rest(picture_of):
    picture = picture_of("PIL.Image.fromarray(np.array([[np.nan, 1, 3]], 'float32'))")
    assert [picture.getpixel((x, 0))[0] for x in (1, 2)] == [0, 255]


def test_a_format_that_providers_refuse_is_converted(picture_of):
    code = "PIL.Image.new('RGB', (3, 2)).save('a.bmp')\n"
    code += "display({'image/bmp': open('a.bmp', 'rb').read()}, raw=True)"
    assert picture_of(code).size == (3, 2)


@pytest.mark.parametrize("ending", ["", "plt.savefig('far.png', bbox_inches='tight')"])
def test_a_label_far_outside_the_figure_does_not_grow_it(picture_of, ending):
    picture = picture_of(f"plt.bar([0, 1], [0.2, 0.6]); plt.text(0, 2500, 'n'); {ending}")
    assert picture.size == (640, 480)


def test_saving_after_showing_saves_the_chart(picture_of):
    picture_of("plt.plot([1, 2], color='black'); plt.show(); plt.savefig('late.png')")
    assert picture_of("Image('late.png')").convert("L").getextrema() == (0, 255)


def test_the_margin_has_the_figures_own_background(picture_of):
    picture = picture_of(
        "with plt.style.context('classic'):\n"
        "    with plt.style.context('dark_background'):\n"
        "        plt.plot([1, 2])\n"
        "    plt.show()"
    )
    assert picture.getpixel((0, 0)) == (0, 0, 0, 255)
