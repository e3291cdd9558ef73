"""Three small harness tasks, one for each kind of request, that need no download."""

import json

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Egypt": "Cairo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Mongolia": "Ulaanbaatar",
    "Burkina Faso": "Ouagadougou",
    "Iceland": "Reykjavík",
}
TEXTS = (
    "The ferry leaves at dawn, and the café on the pier opens an hour before it does.",
    " ".join(f"On day {day} the tide rose {day * 3} centimetres." for day in range(1, 14)),
)


def write_tasks(folder):
    """Write the tasks "pick", "say" and "read" into `folder`, for `include_path`."""
    cities = list(CAPITALS.values())
    questions = [
        {"country": country, "choices": [city, cities[i - 1], cities[i - 3]], "city": city}
        for i, (country, city) in enumerate(CAPITALS.items())
    ]
    ask = {"doc_to_text": "What is the capital of {{country}}?", "fewshot_split": "test"}
    tasks = {
        "pick": {
            **ask,
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "doc_to_target": 0,
            "metric_list": [{"metric": "acc"}],
        },
        "say": {
            **ask,
            "output_type": "generate_until",
            "doc_to_target": "city",
            "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 10, "do_sample": False},
            "filter_list": [
                {
                    "name": "bare",
                    "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}],
                }
            ],
            "metric_list": [{"metric": "exact_match"}],
        },
        "read": {
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": "text",
            "num_fewshot": 0,
            "metric_list": [{"metric": "bits_per_byte"}],
        },
    }
    for name, task in tasks.items():
        rows = [{"text": text} for text in TEXTS] if name == "read" else questions
        data = folder / f"{name}.jsonl"
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        source = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
        task.update(task=name, dataset_path="json", dataset_kwargs=source, test_split="test")
        (folder / f"{name}.yaml").write_text(json.dumps(task))
    return folder
