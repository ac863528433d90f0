import pytest

from zswarm.protocol.round.commit import Commit
from zswarm.wire.base import Malformed


def ready(size, me, dropping=()):
    commit = Commit(size, me)
    commit.become_ready()
    for rank in dropping:
        commit.drop(rank)
    return commit


def test_nobody_commits_before_all_are_ready():
    commit = ready(3, 0)
    commit.merge(ready(3, 1).table())
    assert not commit.decided()
    commit.merge(ready(3, 2).table())
    assert commit.decided()


def test_a_member_that_a_neighbour_still_listens_to_is_waited_for():
    commit = ready(3, 0, dropping=[2])
    commit.merge(ready(3, 1).table())
    assert not commit.decided()
    commit.merge(ready(3, 1, dropping=[2]).table())
    assert commit.decided()


def test_an_old_table_cannot_take_a_drop_back():
    commit = ready(3, 0, dropping=[2])
    commit.merge(((1, (2,)),))
    commit.merge(((1, ()), (0, ())))
    assert commit.decided()
    assert not commit.heeds_abort(2)


def test_nobody_else_can_declare_us_ready():
    commit = Commit(2, 0)
    commit.merge(((0, ()), (1, ())))
    assert not commit.ready


@pytest.mark.parametrize("table", [((3, ()),), ((1, (3,)),)])
def test_ranks_that_do_not_exist_are_refused(table):
    with pytest.raises(Malformed):
        ready(3, 0).merge(table)
