import pytest

from queuety_celery.records import refs
from queuety_celery.records.values import Aggregate, Paged, PagedList, Segment

STORED = [
    ('"[1,\\n2]"', "[1,\n2]"),
    ('["pages","abc",null,300]', Paged("abc", 300)),
    ('["pages","abc",7,300]', PagedList((Segment("abc", 7),), 300)),
    ('["segments",[["abc",7],["def",2]],400]', PagedList((Segment("abc", 7), Segment("def", 2)), 400)),
    ('["aggregate",5,2,true,"key"]', Aggregate(run_id=5, number=2, settled=True, key="key")),
]


@pytest.mark.parametrize(("text", "ref"), STORED)
def test_a_ref_keeps_its_stored_form_alone_and_in_a_dict(text, ref):
    assert (refs.loads(text), refs.dumps(ref)) == (ref, text)
    in_dict = f'{{"pages":{text}}}'
    assert (refs.loads(in_dict), refs.dumps({"pages": ref})) == ({"pages": ref}, in_dict)


def test_a_kind_of_ref_from_a_later_version_is_refused_by_name():
    with pytest.raises(ValueError, match="kind 'blob'"):
        refs.loads('{"a":["blob",1]}')
