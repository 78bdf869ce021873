import json
import pickle

import pytest

from agent_sandbox import Image, InvalidArgumentError
from agent_sandbox._agents.tool import CodeTool
from agent_sandbox._images.manifest import from_manifest, to_manifest

IMAGES = [
    Image(),
    Image.minimal(),
    Image([], preload=[], programs=["node"], files={"/opt/a": b"\xff", "/opt/b": "b", "/c": b""}),
    Image.debian(),
    Image.debian(["gcc", "g++=4:12.2.0-3"], ["numpy"]),
    Image.from_oci("python:3.13"),
    Image.from_oci("./python:3.13"),
    Image.from_oci("oci:folder:name", packages=["numpy"], files={"/opt/a": b"a"}),
]


@pytest.mark.parametrize("image", IMAGES)
def test_an_image_survives_pickle_and_json_and_equals_no_other(image):
    described = json.loads(json.dumps(to_manifest(image)))
    assert {image, pickle.loads(pickle.dumps(image)), from_manifest(described)} == {image}
    assert IMAGES.count(image) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"files": 1},
        {"debian": ["--hook"]},
        {"oci_reference": "-x"},
        {"oci_file": 1},
    ],
)
def test_a_description_is_checked_as_a_new_image_is(change):
    with pytest.raises(InvalidArgumentError, match="cannot be read"):
        from_manifest(to_manifest(Image()) | change)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Image.debian("gcc"),
        lambda: Image.debian(["gcc,--x"]),
        lambda: Image.debian(["./local.deb"]),
        lambda: Image.from_oci(""),
        lambda: Image.from_oci("https://example.com/image"),
        lambda: Image.from_oci("app@sha256:short"),
        lambda: Image.from_oci(None),
    ],
)
def test_a_mistake_is_named_at_once(make):
    with pytest.raises(InvalidArgumentError, match=r"Write it like|must be a list|takes an image"):
        make()


def test_languages_are_those_that_the_build_will_check_for():
    assert Image.from_oci("node:22").languages == ("python", "bash")
    assert Image.from_oci("node:22", programs=["node"]).languages[2:] == ("javascript",)
    assert Image.debian(["r-base-core", "nodejs"]).languages[2:] == ("javascript", "r")


@pytest.mark.parametrize(
    ("image", "words"),
    [
        (Image.debian(["gcc"]), "only its standard library. The image is Debian, with gcc."),
        (Image.debian(["python3-numpy"]), "Python has the packages of the image."),
        (Image.from_oci("a.example/b/c:1", packages=["d"]), "packages and d. The image is c:1."),
        (Image.from_oci("/private/a.tar", programs=["go"]), "is a custom one, with go."),
    ],
)
def test_the_model_is_told_of_the_system(image, words):
    assert words in CodeTool(image=image).description


@pytest.mark.parametrize("name", ["a", "A.b_c-d", "a[b,c]>=1,<2", "a == 1.*", "a~=1.2", "a==1+cpu"])
def test_a_package_may_have_extras_and_versions(name):
    assert Image([name]).packages == (name,)


@pytest.mark.parametrize(
    "name",
    ["", "-e", "./a", "a @ file:///a", "a; os_name == 'posix'", "a=1", "a>1 <2", "a[b", "a b"],
)
def test_a_package_is_only_a_name_with_extras_and_versions(name):
    with pytest.raises(InvalidArgumentError, match="Write it like"):
        Image([name])
