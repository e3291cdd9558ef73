import llamaloom as ll
from benchmarks.host import device


def test_a_model_opens_on_the_timed_stand_in_and_takes_a_step_for_each_token():
    with device.standing_in() as made, ll.LLM(device.model_path(), speculate=False) as llm:
        reply = llm.chat("Hello.", max_tokens=5, ignore_eos=True)
    assert len(reply.tokens) == 5
    assert len(made[-1].launches) >= 5
