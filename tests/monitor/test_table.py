from lightning_hetero.monitor.clock import Timing
from lightning_hetero.monitor.table import RankLabel, RankTable

TIMINGS = [Timing(0.075, 0.025), Timing(0.1, 0.0)]


def tables(board, sizes, steps):
    return [table for _ in range(steps) if (table := board.record(sizes, sizes, TIMINGS))]


def test_a_table_is_due_when_the_split_settles_and_when_it_has_moved_a_lot():
    board = RankTable([RankLabel(0, "tower", "cuda:0", "16-mixed"), RankLabel(1, "laptop", "cpu", "32-true")])
    assert "global batch of 100" in board.start((50, 50), "")
    assert tables(board, (50, 50), 3) == []
    assert tables(board, (75, 25), 50) == [
        "hetero: the split has settled\n"
        "  rank  host    device  precision  batch  samples/s  waiting\n"
        "     0  tower   cuda:0  16-mixed      75      750.0      25%\n"
        "     1  laptop  cpu     32-true       25      250.0       0%"
    ]
    assert tables(board, (72, 28), 400) == []
    assert ["has moved" in table for table in tables(board, (50, 50), 50)] == [True]
    assert tables(board, (75, 25), 200) == [], "only 24 seconds have passed"
    assert len(tables(board, (75, 25), 200)) == 1


def test_a_large_world_is_cut_short():
    assert RankTable([RankLabel(0, "host", "cpu", "32-true")] * 100).start((1,) * 100, "").endswith("and 84 more ranks")
