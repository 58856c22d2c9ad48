"""What the Python targets have found."""

import json

import pytest

from watchword.sources.documents import parse


@pytest.mark.parametrize("text", ["\x7f", "a\x85b", "a \u2028 b", "\\\x9f", "\uffff"])
def test_json_may_hold_characters_that_yaml_may_not(text):
    [document] = parse(json.dumps({text: text}, ensure_ascii=False))
    assert document.value == {text: text}


def test_a_json_number_is_never_text():
    [document] = parse('[1e5, 1e+100, "1e5"]')
    assert document.value == [1e5, 1e100, "1e5"]
