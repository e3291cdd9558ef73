from benchmarks import costly, load


def test_a_short_load_ends_with_every_request_accounted_for():
    report = load.run(requests=100, clients=25)
    assert report.outcomes == {"answered": 70, "disconnected": 20, "refused as malformed": 10}
    assert (report.leaked, report.log) == (False, "")


def test_costly_requests_are_refused_or_take_turns():
    report = costly.run(seconds=2)
    assert report.wrong_answers() == []
    refused = {name for name, outcome in report.outcomes if outcome.startswith("refused")}
    assert refused >= {one.name for one in costly.MIX if one.refusal}
