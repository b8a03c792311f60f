"""The presets as transformers' own configs, written from the models' published shapes."""

from transformers import AutoConfig


def decoder(kind, layers, hidden, heads, kv_heads, ffn, vocab, **others):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    sizes |= {"num_key_value_heads": kv_heads, "intermediate_size": ffn, "vocab_size": vocab}
    return {"model_type": kind, **sizes, **others}


def gemma3(layers, hidden, heads, kv_heads, ffn, **others):
    return decoder("gemma3_text", layers, hidden, heads, kv_heads, ffn, 262208, sliding_window=1024) | others


def gemma4(layers, hidden, heads, kv_heads, ffn, global_kv_heads, **others):
    own = {"attention_k_eq_v": True, "num_global_key_value_heads": global_kv_heads, "hidden_size_per_layer_input": 0}
    return decoder("gemma4_text", layers, hidden, heads, kv_heads, ffn, 262144, sliding_window=1024, **own) | others


def qwen3_5(layers, hidden, heads, kv_heads, ffn, value_heads, **others):
    sizes = layers, hidden, heads, kv_heads, ffn, 248320
    return decoder("qwen3_5_text", *sizes, linear_num_value_heads=value_heads, **others)


def pattern(sliding, times):
    return (["sliding_attention"] * sliding + ["full_attention"]) * times


TIED = {"tie_word_embeddings": True}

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
    "gpt2-large": {"model_type": "gpt2", "num_hidden_layers": 36, "n_embd": 1280, "n_head": 20},
    "gpt2-xl": {"model_type": "gpt2", "num_hidden_layers": 48, "n_embd": 1600, "n_head": 25},
    "pythia-160m": decoder("gpt_neox", 12, 768, 12, 12, 3072, 50304),
    "opt-350m": {"model_type": "opt", "num_hidden_layers": 24, "hidden_size": 1024, "num_attention_heads": 16}
    | {"ffn_dim": 4096, "word_embed_proj_dim": 512, "do_layer_norm_before": False},
    "falcon-7b": {"model_type": "falcon"},
    "phi-3-mini-4k": {"model_type": "phi3", "sliding_window": 2047},
    "llama-3.1-405b": decoder("llama", 126, 16384, 128, 8, 53248, 128256),
    "llava-1.5-7b": {"model_type": "llama", "vocab_size": 32064},
    "mistral-small-4-119b": {"model_type": "mistral4", "architectures": ["Mistral4ForCausalLM"]},
    "mixtral-8x22b": decoder("mixtral", 56, 6144, 48, 8, 16384, 32000),
    "olmoe-1b-7b": {"model_type": "olmoe", "intermediate_size": 1024},
    "qwen1.5-moe-a2.7b": {"model_type": "qwen2_moe"},
    "qwen2-1.5b": decoder("qwen2", 28, 1536, 12, 2, 8960, 151936, **TIED),
    "qwen2-vl-7b": decoder("qwen2", 28, 3584, 28, 4, 18944, 152064),
    "qwen2.5-72b": decoder("qwen2", 80, 8192, 64, 8, 29568, 152064),
    "qwen2.5-vl-3b": decoder("qwen2", 36, 2048, 16, 2, 11008, 151936, **TIED),
    "qwen2.5-vl-7b": decoder("qwen2", 28, 3584, 28, 4, 18944, 152064),
    "qwen3-235b-a22b": decoder("qwen3_moe", 94, 4096, 64, 4, 12288, 151936, head_dim=128, moe_intermediate_size=1536),
    "qwen3-vl-4b": decoder("qwen3", 36, 2560, 32, 8, 9728, 151936, **TIED),
    "qwen3-vl-8b": decoder("qwen3", 36, 4096, 32, 8, 12288, 151936),
    "qwen3-vl-30b-a3b": {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128},
    "qwen3-next-80b-a3b": {"model_type": "qwen3_next"},
    "qwen3.5-0.8b": qwen3_5(24, 1024, 8, 2, 3584, 16, **TIED),
    "qwen3.5-2b": qwen3_5(24, 2048, 8, 2, 6144, 16, **TIED),
    "qwen3.5-4b": qwen3_5(32, 2560, 16, 4, 9216, 32, **TIED),
    "qwen3.5-9b": {"model_type": "qwen3_5_text"},
    "qwen3.5-27b": qwen3_5(64, 5120, 24, 4, 17408, 48),
    "qwen3.5-35b-a3b": {"model_type": "qwen3_5_moe_text"},
    "qwen3.5-122b-a10b": qwen3_5(48, 3072, 32, 2, 1024, 64, moe_intermediate_size=1024)
    | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 1024},
    "qwen3.6-35b-a3b": {"model_type": "qwen3_5_moe_text"},
    "gemma-2-2b": {"model_type": "gemma2"},
    "gemma-2-9b": decoder("gemma2", 42, 3584, 16, 8, 14336, 256000),
    "gemma-4-e2b": decoder("gemma4_text", 35, 1536, 8, 1, 6144, 262144, layer_types=pattern(4, 7))
    | {"num_kv_shared_layers": 20, "use_double_wide_mlp": True},
    "gemma-4-e4b": decoder("gemma4_text", 42, 2560, 8, 2, 10240, 262144, num_kv_shared_layers=18),
    "gemma-4-12b": gemma4(48, 3840, 16, 8, 15360, 1, model_type="gemma4_unified_text"),
    "gemma-4-26b-a4b": gemma4(30, 2816, 16, 8, 2112, 2, enable_moe_block=True)
    | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    "gemma-4-31b": gemma4(60, 5376, 32, 16, 21504, 4),
    "gpt-oss-120b": {"model_type": "gpt_oss"},
    "deepseek-v2-lite": decoder("deepseek_v2", 27, 2048, 16, 16, 10944, 102400, q_lora_rank=None)
    | {"num_experts_per_tok": 6, "moe_intermediate_size": 1408, "first_k_dense_replace": 1},
    "deepseek-v3": {"model_type": "deepseek_v3"},
    "glm-4.7-flash": {"model_type": "glm4_moe_lite"},
    "roberta-base": {"model_type": "roberta", "type_vocab_size": 1, "max_position_embeddings": 514},
    "t5-large": {"model_type": "t5", "num_layers": 24, "d_model": 1024, "num_heads": 16, "d_ff": 4096},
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
