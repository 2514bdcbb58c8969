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
        'Yes, café.\tA "quote"\t2.5\nOne; two\t\t4',
    ],
    ids=["clean", "windows", "headings", "empty column", "totals", "semicolons", "tabs", "plain tabs"],
)
def test_spellings(tmp_path, text):
    path = tmp_path / "pairs.csv"
    path.write_bytes(text.encode())
    assert read_pairs(path) == PAIRS


@pytest.mark.parametrize(
    "sentences",
    [
        ['"Never closed', "b", "c", "d"],
        ['"Opened here', "b", 'and closed here"', "d"],
        ['"Opened here', 'and closed here"', "c", "d"],
        ['"Yes," he said.', '"Wholly quoted."', "c", '"'],
    ],
)
def test_quotes_in_plain_tsv_are_text(tmp_path, sentences):
    path, (a, b, c, d) = tmp_path / "pairs.tsv", sentences
    path.write_text(f"{a}\t{b}\t1\n{c}\t{d}\t2\n")
    assert read_pairs(path) == [(a, b, 1), (c, d, 2)]


@pytest.mark.parametrize("delimiter", ",;")
@pytest.mark.parametrize(
    ("text", "line"),
    [
        ('"a,b,1\nc,d,2\n', 1),
        ('a,"b,1\nc,d,2\n', 1),
        ('a,b,1\n\n"c,d,2\ne,f,3\n', 3),
        ('a,b,1\nc,d,"2', 2),
        ('a,b,1\n"c,d,2\n"e",f,3\n', 2),
        ('a,b,1\n"c,d,2\ne,f,3\ng",h,4\n', 2),
        ('a,b,1\nc,"d,2\ne,f",3\n', 2),
        ('"first,second,score\na,b,1\nc",d,2\n', 1),
        ('"two\nlines",b,1\n"Yes" he said,d,2\n', 3),
    ],
)
def test_a_stray_quote_is_refused_at_its_line(tmp_path, delimiter, text, line):
    path = tmp_path / "pairs.csv"
    path.write_text(text.replace(",", delimiter))
    with pytest.raises(ValueError, match=f"line {line}: cannot read this row"):
        read_pairs(path)


@pytest.mark.parametrize(
    ("text", "pair"),
    [('"Two\nlines",b,1\n', ("Two\nlines", "b", 1)), ("Yes, a;b;2,5\n", ("Yes, a", "b", 2.5))],
    ids=["a cell of two lines", "as many commas as semicolons"],
)
def test_one_pair(tmp_path, text, pair):
    path = tmp_path / "pairs.csv"
    path.write_text(text)
    assert read_pairs(path) == [pair]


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
        (b'"a"\t"b"\t"1"\n"c"\t"d"\t"n/a"\n', "line 2: expected sentence, sentence, score"),
        (b'"a\tb\t1\nc\td\tn/a\n', "line 2: expected sentence, sentence, score"),
        (CLEAN.encode("utf-16"), "save it as a UTF-8 CSV file"),
        (b"a;b;2.5\nc;d;1,250\ne;f;0.5\n", "line 2: the score 1,250 has another decimal mark"),
    ],
)
def test_bad_files(tmp_path, content, message):
    path = tmp_path / "pairs.csv"
    path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_pairs(path)
