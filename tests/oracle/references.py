"""The presets as transformers' own configs, written from the models' published shapes."""

from transformers import AutoConfig


def decoder(kind, layers, hidden, heads, kv_heads, ffn, vocab, **others):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    sizes |= {"num_key_value_heads": kv_heads, "intermediate_size": ffn, "vocab_size": vocab}
    return {"model_type": kind, **sizes, **others}


def gemma3(layers, hidden, heads, kv_heads, ffn, **others):
    return decoder("gemma3_text", layers, hidden, heads, kv_heads, ffn, 262208, sliding_window=1024) | others


PRESETS = {
    "gpt2": {"model_type": "gpt2"},
    "gpt2-medium": {"model_type": "gpt2", "num_hidden_layers": 24, "n_embd": 1024, "n_head": 16},
    "llama-3-70b": decoder("llama", 80, 8192, 64, 8, 28672, 128256),
    "llama-3.1-8b": decoder("llama", 32, 4096, 32, 8, 14336, 128256),
    "llama-3.2-3b": decoder("llama", 28, 3072, 24, 8, 8192, 128256, tie_word_embeddings=True),
    "llama-3.3-70b": decoder("llama", 80, 8192, 64, 8, 28672, 128256),
    "mistral-7b-v0.1": {"model_type": "mistral"},
    "qwen2.5-0.5b": decoder("qwen2", 24, 896, 14, 2, 4864, 151936, tie_word_embeddings=True),
    "qwen3-0.6b": decoder("qwen3", 28, 1024, 16, 8, 3072, 151936, tie_word_embeddings=True),
    "qwen3-1.7b": decoder("qwen3", 28, 2048, 16, 8, 6144, 151936, tie_word_embeddings=True),
    "qwen3-4b": decoder("qwen3", 36, 2560, 32, 8, 9728, 151936, tie_word_embeddings=True),
    "qwen3-14b": decoder("qwen3", 40, 5120, 40, 8, 17408, 151936),
    "qwen3-32b": decoder("qwen3", 64, 5120, 64, 8, 25600, 151936),
    "gemma-3-1b": gemma3(26, 1152, 4, 1, 6912, vocab_size=262144, sliding_window=512),
    "gemma-3-4b": gemma3(34, 2560, 8, 4, 10240),
    "gemma-3-12b": gemma3(48, 3840, 16, 8, 15360),
    "gemma-3-27b": gemma3(62, 5376, 32, 16, 21504, head_dim=128),
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "phi-1.5": {"model_type": "phi"},
    "tinyllama-1.1b": decoder("llama", 22, 2048, 32, 4, 5632, 32000),
    "llama-2-7b": {"model_type": "llama"},
    "llama-2-70b": decoder("llama", 80, 8192, 64, 8, 28672, 32000),
    "llama-3-8b": decoder("llama", 32, 4096, 32, 8, 14336, 128256),
    "llama-3.1-70b": decoder("llama", 80, 8192, 64, 8, 28672, 128256),
    "llama-3.2-1b": decoder("llama", 16, 2048, 32, 8, 8192, 128256, tie_word_embeddings=True),
    "mistral-7b-v0.3": {"model_type": "mistral", "vocab_size": 32768, "sliding_window": None},
    "mixtral-8x7b": {"model_type": "mixtral"},
    "smollm2-135m": decoder("llama", 30, 576, 9, 3, 1536, 49152, tie_word_embeddings=True),
    "qwen2-0.5b": decoder("qwen2", 24, 896, 14, 2, 4864, 151936, tie_word_embeddings=True),
    "qwen2.5-7b": decoder("qwen2", 28, 3584, 28, 4, 18944, 152064),
    "qwen3-8b": decoder("qwen3", 36, 4096, 32, 8, 12288, 151936),
    "qwen3-30b-a3b": {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128},
    "bert-base-uncased": {"model_type": "bert"},
    "bert-large-uncased": decoder("bert", 24, 1024, 16, 16, 4096, 30522),
    "t5-small": {"model_type": "t5"},
    "flan-t5-base": {"model_type": "t5", "num_layers": 12, "d_model": 768, "num_heads": 12}
    | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "vit-base-patch16-224": {"model_type": "vit", "num_labels": 1000},
    "resnet-50": {"model_type": "resnet", "num_labels": 1000},
}


def config_of(keys, **others):
    return AutoConfig.for_model(**keys, **others)


def tiny(kind, **others):
    """Four layers, 128 wide."""
    sizes = {"num_hidden_layers": 4, "hidden_size": 128, "num_attention_heads": 4, "vocab_size": 512}
    own = {"intermediate_size": 352, "num_key_value_heads": 4} if kind == "llama" else {}
    no_dropout = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0} if kind == "gpt2" else {}
    return {"model_type": kind, **sizes, **own, **no_dropout, **others}
