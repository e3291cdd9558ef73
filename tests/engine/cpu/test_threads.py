import threading

from llamaloom.engine.cpu.threads import Budget, Claim


def share(claim):
    with claim.batch() as threads:
        return threads


def test_busy_contexts_share_in_proportion_and_an_idle_one_holds_none():
    budget = Budget(12)
    large, small = Claim(12, budget), Claim(6, budget)
    assert [share(large), share(small), share(large)] == [12, 4, 8]
    small.rest()
    assert share(large) == 12


def test_minimums_that_do_not_fit_together_take_turns():
    budget, got = Budget(4), []
    first, second = Claim((4, 3), budget), Claim((4, 3), budget)
    with first.batch():
        waiter = threading.Thread(target=lambda: got.append(share(second)))
        waiter.start()
        waiter.join(0.05)
        assert got == []
    waiter.join()
    assert got == [3]


def test_a_limit_beats_what_a_context_asks_for():
    budget = Budget(2)
    assert share(Claim(8, budget)) == 8
    budget.limit = 1
    assert share(Claim((8, 4), budget)) == 1
