import json
import threading

import pytest

from benchmarks import grading
from benchmarks.contestants.base import Contestant, Reply
from benchmarks.drive import converse, drive
from benchmarks.flags import SERVER_FLAGS
from benchmarks.jobs import JOBS, make_job


@pytest.mark.parametrize("name", JOBS)
def test_a_seed_fixes_the_text_and_another_changes_it(name):
    assert make_job(name, 1) == make_job(name, 1)
    assert len({repr(make_job(name, seed)) for seed in range(5)}) >= 4


@pytest.mark.parametrize(
    ("name", "conversations", "turns", "in_flight"),
    [
        ("single", 1, 1, 1),
        ("parallel", 16, 1, 16),
        ("shared-prefix", 32, 1, 16),
        ("extract", 32, 1, 16),
        ("conversations", 12, 4, 4),
    ],
)
def test_chat_jobs_have_their_shape_and_no_request_twice(name, conversations, turns, in_flight):
    job = make_job(name, 0)
    assert len({talk[0] for talk in job.conversations}) == conversations
    assert {len(talk) for talk in job.conversations} == {turns}
    assert job.in_flight == in_flight


def test_the_image_job_asks_eight_questions_about_each_of_four_pictures():
    job = make_job("images", 0)
    asked = {(turn[0]["image_url"]["url"], turn[1]["text"]) for (turn,) in job.conversations}
    assert (len(asked), len(dict(asked)), job.in_flight) == (32, 4, 8)


def test_bulk_jobs_have_their_shape_and_no_item_twice():
    assert len(set(make_job("embed", 0).texts)) == 512
    items = dict(make_job("score", 0).items)
    assert [len(set(choices)) for choices in items.values()] == [4] * 20


def test_every_job_that_llama_server_runs_has_tuned_flags():
    served = {name for name, entry in JOBS.items() if "llama-server" in entry.contestants}
    assert set(SERVER_FLAGS) == served


def test_known_answers_are_valid_and_stand_in_their_messages():
    job = make_job("extract", 3)
    replies = [json.dumps(answer) for answer in job.answers]
    assert grading.grade_records(replies, job.answers, job.schema) == {"valid": 1, "accuracy": 1}
    for (message,), answer in zip(job.conversations, job.answers, strict=True):
        assert all(str(value) in message for name, value in answer.items() if name != "paid")


def test_a_wrong_field_costs_one_field_and_an_invalid_reply_costs_all():
    job = make_job("extract", 0)
    answers = job.answers[:4]
    replies = [
        json.dumps(answers[0]),
        json.dumps({**answers[1], "city": "Atlantis"}),
        json.dumps({**answers[2], "quantity": "many"}),
        json.dumps(answers[3])[:-1],
    ]
    assert grading.grade_records(replies, answers, job.schema) == {
        "valid": 0.5,
        "accuracy": 11 / 24,
    }


def test_repetition_counts_loops_within_and_across_replies():
    assert grading.repetition(["one two three four five six"]) == 0
    assert grading.repetition(["one two three four"] * 2) == 0.5
    assert grading.repetition(["and so " * 50]) > 0.9


def test_a_percentile_is_one_of_the_values():
    assert grading.percentile(range(200, 0, -1), 0.99) == 198
    assert grading.percentile([3, 9, 5], 0.99) == 9


def test_each_turn_carries_the_history_and_waits_behind_other_conversations():
    job, seen = make_job("conversations", 0), []

    def chat(messages):
        seen.append([message["content"] for message in messages])
        return Reply(f"reply {len(messages) // 2}", 0, 0, 0)

    converse(chat, job, 1)
    assert [len(contents) for contents in seen] == [2] * 12 + [4] * 12 + [6] * 12 + [8] * 12
    first, second, *_ = job.conversations[0]
    assert [job.system, first, "reply 1", second] in seen


def test_a_contestant_that_stops_early_gets_no_rate():
    class Lazy(Contestant):
        def chat(self, messages, max_tokens, schema):
            return Reply("Done.", 10, 0, 2)

    with pytest.raises(RuntimeError, match="before its 128 tokens"):
        drive(Lazy(), make_job("single", 0))


def test_the_long_prompt_arrives_while_other_replies_stream():
    job, delivered, arrived = make_job("latency", 0), [], threading.Event()

    class Streamer(Contestant):
        def stream(self, messages, max_tokens):
            long = messages[0]["content"] == job.long_prompt
            if long:
                arrived.set()
            for _ in range(max_tokens):
                if len(delivered) >= job.arrives_after:
                    assert arrived.wait(30)
                delivered.append(long)
                yield "word"

    outcome = drive(Streamer(), job)
    assert outcome.work == len(delivered) == 8 * 48 + 8
    assert delivered.index(True) >= job.arrives_after
    assert outcome.figures["gap_median_ms"] <= outcome.figures["gap_p99_ms"]
