"""Small safetensors checkpoints and tokenizers, made without PyTorch."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

TEXTS = [
    "The weaver's shuttle crossed the loom 12345 times, and she'd counted them all.",
    "  two spaces,\ttabs\n\nand line breaks\r\n",
    "Ça va très bien, cafe\u0301 😀 日本語のテキスト Привет",
    "def add(a, b):\n    return a + b  # 3.14159",
    "I'M SHOUTING... isn't it?!",
]
SCRIPTS = [
    "The fishermen mend their nets beside the sea.",
    "어부들은 바다 옆에서 그물을 고칩니다.",
    "मछुआरे समुद्र के किनारे अपने जाल ठीक करते हैं।",
    "يصلح الصيادون شباكهم بجانب البحر.",
    "Рыбаки чинят сети у моря.",
    "漁師たちは海辺で網を繕っている。",
    "ชาวประมงซ่อมอวนอยู่ริมทะเล",
    "Οι ψαράδες μπαλώνουν τα δίχτυα τους.",
]
VOCAB_SIZE = 384
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+%s"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*%s"
    r"|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def make_tokenizer(style="gpt2"):
    """A tokenizer of one family's structure, trained on `TEXTS`."""
    if style == "bert":
        return _word_piece()
    if style == "unigram":
        return _unigram()
    if style in ("sentencepiece", "mistral", "phi3", "gemma"):
        return _sentence_piece(style)
    plain = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    steps = {
        "gpt2": [words],
        "smollm": [pre_tokenizers.Digits(individual_digits=True), words],
        "llama3": [pre_tokenizers.Split(Regex(_WORDS % "{1,3}"), "isolated"), plain],
        "qwen": [pre_tokenizers.Split(Regex(_WORDS % ""), "isolated"), plain],
        "tekken": [pre_tokenizers.Split(Regex(_CASED % ("", "", "")), "isolated"), plain],
        "phi4": [
            pre_tokenizers.Split(Regex(_CASED % (_ENDING, _ENDING, "{1,3}")), "removed", True),
            plain,
        ],
    }
    tokenizer = Tokenizer(models.BPE(ignore_merges=style in ("llama3", "tekken")))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps[style])
    if style == "qwen":
        tokenizer.normalizer = normalizers.NFC()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 4,
        special_tokens=["<s>", "</s>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    if style == "llama3":
        tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 0)]
        )
    return tokenizer


def _word_piece():
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    trainer = trainers.WordPieceTrainer(vocab_size=150, special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator([*TEXTS, *SCRIPTS[1:3]], trainer)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer


def _unigram():
    tokenizer = Tokenizer(models.Unigram())
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    trainer = trainers.UnigramTrainer(
        vocab_size=150, special_tokens=special, unk_token="<unk>", show_progress=False
    )
    tokenizer.train_from_iterator([*TEXTS, "< s > /"], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> </s> $B </s>", [("<s>", 0), ("</s>", 2)]
    )
    return tokenizer


def _sentence_piece(style):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 60, special_tokens=special, show_progress=False
    )
    tokenizer.train_from_iterator(TEXTS[:1], trainer)
    described = json.loads(tokenizer.to_str())
    described["added_tokens"] = described["added_tokens"][:3]
    described["added_tokens"][2]["rstrip"] = style == "phi3"
    tokenizer = Tokenizer.from_str(json.dumps(described))
    if style == "mistral":
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if style == "gemma":
        tokenizer.normalizer = steps[1]
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("▁▁", "\n\n")])
    return tokenizer


def write_llama(folder, *, width=64, layers=2, vocab_size=VOCAB_SIZE, style="gpt2", shards=1):
    folder.mkdir(parents=True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_attention_heads": 2,
        "num_hidden_layers": layers,
        "max_position_embeddings": 512,
        "vocab_size": vocab_size,
        "tie_word_embeddings": True,
    }
    edit_json(folder / "config.json", **config)
    edit_json(folder / "tokenizer_config.json", bos_token="<s>", eos_token="</s>")
    make_tokenizer(style).save(str(folder / "tokenizer.json"))
    shapes = {"embed_tokens": (vocab_size, width), "norm": (width,)}
    for at in (f"layers.{layer}." for layer in range(layers)):
        shapes |= {f"{at}self_attn.{part}_proj": (width, width) for part in "qkvo"}
        shapes |= {f"{at}mlp.{part}_proj": (2 * width, width) for part in ("gate", "up")}
        shapes |= {f"{at}{part}_layernorm": (width,) for part in ("input", "post_attention")}
        shapes[f"{at}mlp.down_proj"] = (width, 2 * width)
    random = np.random.default_rng(0)
    tensors = {
        f"model.{name}.weight": random.random(shape, np.float32) - 0.5
        for name, shape in shapes.items()
    }
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    places = {
        name: f"model-{index % shards + 1:05}-of-{shards:05}.safetensors"
        for index, name in enumerate(tensors)
    }
    for file in set(places.values()):
        save_file({name: tensors[name] for name in places if places[name] == file}, folder / file)
    edit_json(folder / "model.safetensors.index.json", weight_map=places)
    return folder


def edit_json(path, **values):
    before = json.loads(path.read_bytes()) if path.exists() else {}
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(before | values, indent=2))


def edit_weights(folder, changes):
    """Replace tensors by name; None removes one."""
    path = folder / "model.safetensors"
    tensors = {name: value.copy() for name, value in load_file(path).items()} | changes
    save_file({name: value for name, value in tensors.items() if value is not None}, path)


def add_pooling(folder, mode="mean_tokens", *more_modules):
    kinds = ["Transformer", "Pooling", *more_modules]
    modules = [
        {"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    edit_json(folder / "1_Pooling/config.json", **{f"pooling_mode_{mode}": True})
