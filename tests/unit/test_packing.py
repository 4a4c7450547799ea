from datetime import date

import pytest

from queuety_celery.values.packing import Packer, fingerprint

packer = Packer(10**9, 10**9, "")


@pytest.mark.parametrize(
    ("state", "released"),
    [
        ({}, "e3b0c44298fc1c149afbf4c8996fb92427ae41e4"),
        ({"b": [1, 2], "a": {"y": 1, "x": "é"}}, "e3228043988df4b61ce1d2c2826a442416bfd75a"),
        ({"text": "x" * 300, "table": dict.fromkeys(range(99, 0, -1))}, "27281246be707726efca4350ee6416fc416ef868"),
        ({"numbers": range(2500), "again": range(2500)}, "4707b274c18c3da75bd62941aace2c4f38355d83"),
        ({"late dict": [*range(2500), {"b": 1.0, "a": date(2030, 1, 2)}]}, "5ceacd30eae45d9cbc720859bd4a91e5cc83f379"),
        ({"braces": ["{" * 100_000] * 7}, "dfcf893b1eb63725c0dacfe3a13e9c7c46fc2f92"),
        ({"rows": [{"n": n, "a": "x" * 700} for n in range(1500)]}, "ac88115c59b9df9f5b94bb48f30daf0e79ff63e6"),
    ],
)
def test_a_fingerprint_is_what_the_first_release_stored(state, released):
    assert fingerprint(*packer.mapping(state)) == released


def test_what_the_state_already_has_is_not_sent_again():
    rows = [f"{n:040}" for n in range(2500)]
    state, _ = packer.mapping({"rows": rows, "text": "x" * 300})
    on_top = Packer(10**9, 10**9, "", state)
    assert on_top.mapping({"rows": iter(rows), "text": "x" * 300}) == (state, [])
    assert [page.text for page in on_top.mapping({"rows": [*rows, "new"]})[1]] == ['"new"']
