"""Values computed with transformers. Run this as a module to compute them again."""

import json
from pathlib import Path

PATH = Path(__file__).with_suffix(".json")


def reference_values():
    """The sections "score", "embed" and "rerank", each with its model and its cases."""
    return json.loads(PATH.read_text(encoding="utf-8"))


def _score(model, tokenize, case):
    start = len(tokenize(case["context"]).input_ids[0])
    ids = tokenize(case["context"] + case["continuation"]).input_ids
    rows, tokens = model(ids).logits[0, start - 1 :].log_softmax(-1), ids[0, start:].tolist()
    return {
        "tokens": tokens,
        "logprobs": [round(rows[at, token].item(), 4) for at, token in enumerate(tokens)],
    }


def _embed(model, tokenize, case):
    mean = model(**tokenize(case["text"])).last_hidden_state[0].mean(0)
    return {"vector": [round(x, 5) for x in (mean / mean.norm()).tolist()]}


def _rerank(model, tokenize, case):
    return {"logit": round(model(**tokenize(case["query"], case["document"])).logits.item(), 4)}


def _recompute():
    from functools import partial

    import transformers

    values = reference_values()
    for section, compute, kind in (
        ("score", _score, transformers.AutoModelForCausalLM),
        ("embed", _embed, transformers.AutoModel),
        ("rerank", _rerank, transformers.AutoModelForSequenceClassification),
    ):
        name = values[section]["model"]
        model = kind.from_pretrained(name, dtype="float32")
        tokenize = partial(transformers.AutoTokenizer.from_pretrained(name), return_tensors="pt")
        for case in values[section]["cases"]:
            case |= compute(model, tokenize, case)
    values["method"] = f"transformers {transformers.__version__}, float32, CPU"
    PATH.write_text(json.dumps(values, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    _recompute()
