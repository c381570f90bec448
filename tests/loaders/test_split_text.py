import pytest
from hypothesis import given
from hypothesis import strategies as st

from autosplit import AutosplitError
from autosplit.loaders.split_text import parse_split


@pytest.mark.parametrize(
    ("typed", "text", "loader_chokes"),
    [
        ("17.2,24", "17.2,24", False),
        (" 17.2, 24 ", "17.2,24", False),
        ("0,24", "0,24", False),
        ("0,1.0", "0,1", False),
        ("20", "20", False),
        ([17.2, 24], "17.2,24", False),
        ("17 24", "17,24", True),
        ("17GB,24GB", "17,24", True),
        ("17 GiB, 24 gb", "17,24", True),
        ("17408MB,24G", "17,24", True),
        ("[17.2, 24]", "17.2,24", True),
        ("'17.2,24'", "17.2,24", True),
        ("17.2,24,", "17.2,24", True),
        ("17,2; 24", "17.2,24", True),
    ],
)
def test_spellings(typed, text, loader_chokes):
    split = parse_split(typed, 2)
    assert split.text == text
    assert any("would fail" in warning for warning in split.warnings) == loader_chokes


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("17,2,24", "Did you mean 17.2,24?"),
        ("17,5,23,5", "Did you mean 17.5,23.5?"),
        ("20,20,20", "one number for each card"),
        ("0,1", "device numbers"),
        ("1, 0", "device numbers"),
        ("auto", "autosplit plan"),
        ("17,,24", "empty place"),
        ("-1,24", "not a size"),
        ("nan,24", "not a size"),
        ("", "needs numbers"),
    ],
)
def test_questions(typed, words):
    with pytest.raises(AutosplitError) as error:
        parse_split(typed, 2)
    assert words in str(error.value)


@given(st.text("0123456789.,; []GBmb-e²\u0663", max_size=14))
def test_any_text_is_understood_or_refused(typed):
    try:
        split = parse_split(typed, 3)
    except AutosplitError as error:
        assert "--gpu-split" in str(error)
    else:
        assert [float(number) for number in split.text.split(",")] == pytest.approx(split.numbers, abs=1e-9)
