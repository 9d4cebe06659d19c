import pytest

from worker.errors import Refuse
from worker.model.lumis import mask_from_crabserver, parse_mask, parse_run_range

MASK = {99: [(7, 7)], 380001: [(1, 120), (135, 135)]}


@pytest.mark.parametrize(
    "text",
    [
        '{"380001": [[1, 120], [135, 135]], "99": [[7, 7]]}',
        '\ufeff\r\n{\r\n\t"380001": [[1, 120],\r\n [135, 135]],\r\n\r\n "99": [[7, 7]]\r\n}\r\n\r\n',
        '{"380001": [[135, 135], [50, 120], [1, 49], [60, 70]], "99": [[7, 7]], "100": []}',
        '{"380001": [[1, 120]], "99": [[7, 7]], "380001": [[135, 135]]}',
        '{" 380001": [["1", "120"], [135.0, 135.0]], "0099": [[7, 7]]}',
    ],
)
def test_a_mask_is_read_as_people_save_it(text):
    assert list(parse_mask(text, "Data.lumiMask").items()) == list(MASK.items())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid JSON"),
        ("<html>Sign in</html>", "not valid JSON"),
        ("{'1': [[1, 2]]}", "line 1 column 2"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        ("[[1, 2]]", "must map each run"),
        ("{}", "selects no lumi"),
        ('{"1": []}', "selects no lumi"),
        ('{"Run1": [[1, 2]]}', "'Run1' is not a whole number"),
        ('{"1": [1, 20]}', "run 1: 1 is not a range"),
        ('{"1": "1-20"}', "run 1: expected a list of ranges"),
        ('{"1": [[1, 2, 3]]}', "is not a range"),
        ('{"1": [[9, 2]]}', "from 9 to 2 runs backwards"),
        ('{"1": [[-1, 2]]}', "-1 is not a whole number"),
        ('{"1": [[1, 2.5]]}', "2.5 is not a whole number"),
        ('{"1": [[true, Infinity]]}', "True is not a whole number"),
        ('{"1": [[1, 4294967296]]}', "from 0 to 4294967295"),
    ],
)
def test_a_bad_mask_is_refused_with_the_cause(text, cause):
    with pytest.raises(Refuse, match=f"^Data.lumiMask.*{cause}"):
        parse_mask(text, "Data.lumiMask")


def test_crabservers_form_is_the_same_mask():
    assert mask_from_crabserver(["380001", "99"], ["1,120,135,135", "7,7"]) == MASK
    assert mask_from_crabserver([], []) is None
    for lumis, cause in (([], "1 runs but 0 lists"), (["1,5,9"], "is not a range"), (["1,x"], "'x' is not")):
        with pytest.raises(Refuse, match=cause):
            mask_from_crabserver(["1"], lumis)


def test_run_ranges():
    assert parse_run_range(" 198050, 193093 - 193999,193500,") == ((193093, 193999), (198050, 198050))
    assert parse_run_range("") == ()


@pytest.mark.parametrize("text", ["5-1", "1-2-3", "1-", "-4", "a", "1 2", "1;2", "9" * 5000])
def test_a_bad_run_range_is_refused(text):
    with pytest.raises(Refuse, match=r"^runRange '"):
        parse_run_range(text)
