"""Steer a sequence: change a token as it is generated, and compare with a fork left alone."""

import os

import llamaloom as ll

MODEL = os.environ.get("LLAMALOOM_MODEL", "HuggingFaceTB/SmolLM2-360M-Instruct")

with ll.Model(MODEL) as model, model.context(context_size=512, sequences=2) as context:
    steered = context.sequence()
    # A sequence holds only what it is fed, and some models expect BOS at the start.
    opening = "Once upon a time, in a small village,"
    steered.feed(model.tokenize(opening, add_bos=model.special_tokens.adds_bos))
    # The fork shares the computed prompt.
    free = steered.fork()
    start = model.tokenize(" there lived")

    with free.generate(start, max_tokens=24) as stream:
        for _ in stream:
            pass
    print("Free:   ", model.detokenize(free.tokens))

    with steered.generate(start, max_tokens=24) as stream:
        for token in stream:
            if token.text in (" a", " an", " two"):
                # The model goes on as if it had chosen these tokens itself.
                stream.replace(model.tokenize(" a clockwork dragon"))
                break
        for _ in stream:
            pass
    print("Steered:", model.detokenize(steered.tokens))
