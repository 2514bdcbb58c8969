"""What a wrong call must do."""

import pytest

import octile


def assert_refused(function, arguments, *mentions):
    with octile.trace() as calls, pytest.raises((ValueError, TypeError)) as raised:
        function(**arguments)
    assert not list(calls)
    for words in mentions:
        raised.match(rf"\b{words}\b")
