from benchmarks import load


def test_a_short_load_ends_with_every_request_accounted_for():
    report = load.run(requests=100, clients=25)
    assert report.outcomes == {"answered": 70, "disconnected": 20, "refused as malformed": 10}
    assert (report.leaked, report.log) == (False, "")
