import os
import zipfile

import pytest


@pytest.fixture
def add_wheel():
    def add(project, tag, source):
        name = project.name
        info = f"{name}-1.0.dist-info"
        wheel_name = f"{name}-1.0-{tag}.whl"
        with zipfile.ZipFile(project / wheel_name, "w") as wheel:
            wheel.writestr(f"{name}.py", source)
            metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n"
            wheel.writestr(f"{info}/METADATA", metadata)
            wheel.writestr(
                f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n"
            )
            wheel.writestr(f"{info}/entry_points.txt", f"[console_scripts]\n{name} = {name}:main\n")
            wheel.writestr(f"{info}/RECORD", "")
        with (project / "index.html").open("a") as page:
            page.write(f'<a href="{wheel_name}">wheel</a>')

    return add


@pytest.fixture
def index(tmp_path, monkeypatch, add_wheel):
    """A package index in a folder, named the way a host's pip settings would name it."""
    project = tmp_path / "index-password" / f"pkg{os.urandom(4).hex()}"
    project.mkdir(parents=True)
    add_wheel(project, "py3-none-any", "def main(): print('from the wheel')")
    (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = {project.parent.as_uri()}\n")
    for variable in [v for v in os.environ if v.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    return project
