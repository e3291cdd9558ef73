from llamaloom.engine.cpu.tuner import ThreadTuner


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
