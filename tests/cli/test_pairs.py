"""Files of sentence pairs, as people save them."""

import pytest

from octile.cli._pairs import read_pairs

PAIRS = [("Yes, café.", 'A "quote"', 2.5), ("One; two", "", 4)]
CLEAN = '"Yes, café.","A ""quote""",2.5\nOne; two,,4\n'


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "My pairs\n\nfirst,second,score\n" + CLEAN + ",,\n\n",
        CLEAN.replace("\n", ",\n"),
        CLEAN + "Total,,6.5\n,Average:,3.25\n",
        'Yes, café.;"A ""quote""";2,5\n"One; two";;4\n',
        'Yes, café.\t"A ""quote"""\t2.5\nOne; two\t\t4',
    ],
    ids=["clean", "windows", "headings", "empty column", "totals", "semicolons", "tabs"],
)
def test_spellings(tmp_path, text):
    path = tmp_path / "pairs.csv"
    path.write_bytes(text.encode())
    assert read_pairs(path) == PAIRS


def test_a_first_row_without_a_score_is_not_dropped_in_silence(tmp_path, capsys):
    path = tmp_path / "pairs.csv"
    path.write_text("a,b,n/a\nc,d,1\n")
    assert read_pairs(path) == [("c", "d", 1)]
    assert "line 1: taking ['a', 'b', 'n/a'] for a heading" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no text"),
        (b"first,second\n", "has no row of the form"),
        (b"a,b,1\n\nYes, unquoted,b,2\n", "line 3: expected sentence, sentence, score"),
        (b"Yes, unquoted,b,2\na,b,1\n", "line 1: expected sentence, sentence, score"),
        (CLEAN.encode("utf-16"), "save it as a UTF-8 CSV file"),
        (b"a;b;2.5\nc;d;1,250\ne;f;0.5\n", "line 2: the score 1,250 has another decimal mark"),
    ],
)
def test_bad_files(tmp_path, content, message):
    path = tmp_path / "pairs.csv"
    path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_pairs(path)
