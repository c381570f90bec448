from pathlib import Path

import pytest


@pytest.fixture
def matches_record(request):
    """Compares text with a file of this folder. With --rerecord it writes the file, for `git diff` to show."""

    def compare(name, text):
        file = Path(__file__).parent / name
        if request.config.getoption("--rerecord"):
            file.parent.mkdir(exist_ok=True)
            file.write_text(text, encoding="utf-8", newline="\n")
        assert text == file.read_text(encoding="utf-8"), (
            "If this is meant: python run.py test tests/recorded --rerecord"
        )

    return compare
