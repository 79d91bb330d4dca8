"""Tiny randomly initialized models and a tiny synthetic data set."""

import json
import random

TOPICS = {
    "alarm": ["wake", "alarm", "morning", "seven"],
    "music": ["play", "song", "jazz", "louder"],
    "weather": ["rain", "sunny", "forecast", "cold"],
}
FILLERS = ["please", "the", "a", "now", "turn", "lights", "on", "me", "it", "today"]
SPECIALS = ["<pad>", "<unk>", "<s>", "</s>", "<mask>"]
WORDS = [*SPECIALS, *FILLERS, *(word for words in TOPICS.values() for word in words)]

_SIZES = {"num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
CONFIGS = {
    "bert": {"hidden_size": 16, **_SIZES},
    "roberta": {"hidden_size": 24, **_SIZES},
    "llama": {"hidden_size": 32, **_SIZES},
    "gemma2": {"hidden_size": 16, "head_dim": 8, "num_key_value_heads": 1, **_SIZES},
    "gpt2": {"n_embd": 16, "n_layer": 3, "n_head": 2},
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 3, "num_heads": 2},
}
ENCODERS = {
    "xlm-roberta": {"hidden_size": 16, **_SIZES},
    "data2vec-text": {"hidden_size": 16, **_SIZES},
    "distilbert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32},
    "deberta-v2": {"hidden_size": 16, "relative_attention": True, **_SIZES},
}
CAUSAL = ("llama", "gemma2", "gpt2")


def save_model(family, directory):
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if family not in CAUSAL:
        tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A </s>", special_tokens=[("<s>", 2), ("</s>", 3)]
        )
    names = ["pad_token", "unk_token", "bos_token", "eos_token", "mask_token"]
    special_tokens = dict(zip(names, SPECIALS, strict=True))
    transformers.TokenizersBackend(tokenizer_object=tokenizer, **special_tokens).save_pretrained(
        directory
    )
    ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(WORDS), **ids, **(CONFIGS | ENCODERS)[family]
    )
    torch.manual_seed(0)
    auto_class = transformers.AutoModelForMaskedLM if family in ENCODERS else transformers.AutoModel
    auto_class.from_config(config).save_pretrained(directory)
    return directory


def generate_utterances():
    """Yield learnable but noisy rows. Split sizes are odd, so two workers get unequal shards."""
    rng = random.Random(0)
    for split, count in [("train", 91), ("dev", 61), ("test", 31)]:
        for index in range(count):
            intent = list(TOPICS)[index % 3]
            words = rng.sample(TOPICS[intent], 2) + rng.sample(FILLERS, rng.randint(1, 4))
            rng.shuffle(words)
            annotated = (f"[{intent}_kind : {w}]" if w in TOPICS[intent][2:] else w for w in words)
            hypothesis = [rng.choice(WORDS[5:]) if rng.random() < 0.3 else word for word in words]
            yield {
                "split": split,
                "text": " ".join(words),
                "asr": " ".join(hypothesis),
                "intent": intent,
                "annotation": " ".join(annotated),
            }


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path
