from llamaloom.core.throttle import Throttle
from llamaloom.core.tuner import ThreadTuner


def measured(costs):
    throttle = Throttle()
    for _ in range(3):
        for rows, seconds in costs.items():
            throttle.costs.observe(rows, seconds)
    return throttle


def test_the_draft_length_follows_the_measured_curve():
    throttle = measured({1: 20, 2: 33, 3: 44, 4: 45, 5: 70, 6: 71})
    assert throttle.lengths([[0.8, 0.64, 0.5, 0.4, 0.3]], requests=1, rows=1, room=60) == [3]
    assert throttle.lengths([[0.5, 0.25, 0.1]], requests=1, rows=1, room=60) == [0]
    assert throttle.lengths([[0.9, 0.8, 0.7]], requests=1, rows=1, room=1) == [1]


def test_under_load_drafts_fall_to_zero_and_are_probed_now_and_then():
    throttle = measured({16: 160, 20: 200, 24: 240, 28: 280, 32: 320})
    drafted = [
        any(throttle.lengths([[0.85]] * 16, requests=16, rows=16, room=16)) for _ in range(200)
    ]
    assert 0 < sum(drafted) < 5


def test_a_draft_model_that_costs_too_much_is_not_used():
    throttle, chances = measured({1: 20, 2: 22, 3: 24}), [[0.7, 0.5]]
    for step, length in ((1, 2), (20, 0)):
        found = throttle.lengths(
            chances, requests=1, rows=1, room=9, extra=lambda n, s=step: s * n[0]
        )
        assert found == [length]


def run(tuner, steps, seconds, contended):
    used = []
    for _ in range(steps):
        used.append(tuner.threads(2, 1, 1))
        tuner.observe(1, seconds[used[-1]], contended)
    return used


def test_threads_drop_beside_busy_work_and_come_back_after_it():
    tuner = ThreadTuner()
    assert set(run(tuner, 50, {1: 30, 2: 18}, False)) == {2}
    assert run(tuner, 100, {1: 30, 2: 66}, True).count(2) < 10
    assert run(tuner, 200, {1: 30, 2: 18}, False)[-50:] == [2] * 50


def test_the_minimum_holds():
    tuner = ThreadTuner()
    run(tuner, 50, {1: 30, 2: 66}, True)
    assert tuner.threads(2, 2, 1) == 2


def test_no_trial_is_spent_on_a_step_unlike_the_last():
    tuner = ThreadTuner()
    run(tuner, 4, {2: 66}, True)
    assert (tuner.threads(2, 1, 500), tuner.threads(2, 1, 1)) == (2, 1)


def test_one_slow_step_does_not_rule_a_size_out_for_good():
    throttle, chances = measured({1: 20}), [[0.9]]
    throttle.costs.observe(2, 400)
    assert throttle.lengths(chances, requests=1, rows=1, room=1) == [0]
    for _ in range(300):
        throttle.costs.observe(1, 20)
    assert throttle.lengths(chances, requests=1, rows=1, room=1) == [1]


def test_one_lucky_step_does_not_make_rows_look_free_under_load():
    throttle = measured({1: 20, 16: 170, 18: 165})
    assert not any(throttle.lengths([[0.4]] * 16, requests=16, rows=16, room=16))
