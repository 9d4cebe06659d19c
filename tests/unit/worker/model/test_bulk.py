"""Pausing the cycle collector does not keep it from its work."""

import gc
import weakref

import pytest

from worker.model.bulk import MANY, SKIPS_BEFORE_COLLECTING, in_bulk


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.mark.parametrize(("objects", "blocks"), [(10, 20_000), (2 * MANY, 3 * SKIPS_BEFORE_COLLECTING)])
def test_garbage_between_blocks_is_collected(objects, blocks):
    cycles = []
    for _ in range(blocks):
        cycles.append(weakref.ref(Cycle()))
        with in_bulk():
            made = [[] for _ in range(objects)]
        del made
    assert sum(cycle() is not None for cycle in cycles) <= blocks / 3


def test_no_collection_walks_the_objects_of_a_large_block():
    with in_bulk():
        made = [[] for _ in range(2 * MANY)]
        assert gc.get_count()[0] > MANY
    assert any(old is made for old in gc.get_objects(generation=2))


def test_the_collector_is_left_as_it_was_found():
    with pytest.raises(KeyError), in_bulk():
        with in_bulk():
            pass
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()
