from llamaloom.engine.profile import CPU, GPU
from llamaloom.engine.speculation.throttle import PACKED_SLOPE, Throttle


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


def test_a_doubtful_draft_is_tried_only_where_rows_may_be_nearly_free():
    for throttle, expected in ((Throttle(), [0]), (Throttle(PACKED_SLOPE), [1])):
        throttle.costs.observe(1, 0.02)
        throttle.costs.observe(1, 0.02)
        assert throttle.lengths([[0.2, 0.02]], requests=1, rows=1, room=60) == expected


def test_a_gpu_that_has_only_run_full_batches_tries_likely_drafts():
    def drafted(profile):
        throttle = Throttle(fixed_rows=profile.fixed_rows)
        for _ in range(5):
            throttle.costs.observe(64, 0.01)
        return sum(throttle.lengths([[0.8, 0.64]] * 64, requests=64, rows=64, room=192))

    assert (drafted(CPU), drafted(GPU)) == (0, 128)
