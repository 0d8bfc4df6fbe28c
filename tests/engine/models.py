"""Tiny seeded models of every family, in memory or saved as a folder that `load_model` and peers can read."""

import re
from pathlib import Path

import tokenizers
import torch
import transformers

VOCAB_SIZE = 320
WINDOW = 24

_BASE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 8192,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_WINDOWS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
_MAMBA = {
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_d_state": 8,
    "mamba_n_groups": 1,
    "mamba_chunk_size": 8,
}
_DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}

# By transformers' model type. "lfm3" and "lara_mini" have all three components.
FAMILIES = {
    "llama": {},
    "gpt2": {"head_dim": None},
    "qwen3": {},
    "mistral": {"sliding_window": WINDOW},
    "qwen2_moe": {**_EXPERTS, **_WINDOWS, "use_sliding_window": True},
    "phimoe": {"sliding_window": WINDOW, "num_local_experts": 4},
    "gemma2": {**_WINDOWS, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
    "gemma3_text": _WINDOWS,
    "gemma4_text": {
        **_WINDOWS,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "hidden_size_per_layer_input": 8,
        "global_head_dim": 32,
    },
    "gpt_oss": {**_WINDOWS, "num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "head_dim": None,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
        "first_k_dense_replace": 2,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "moe_intermediate_size": 32,
    },
    "qwen3_5_text": _DELTA,
    "qwen3_next": {**_DELTA, **_EXPERTS},
    "bamba": {**_MAMBA, "attn_layer_indices": [1, 3]},
    "granitemoehybrid": {
        **_MAMBA,
        "layer_types": ["mamba", "attention"] * 2,
        "num_local_experts": 0,
        "shared_intermediate_size": 64,
    },
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention", "mamba", "mlp"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 8,
    },
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 128},
    "mamba2": {"num_heads": 8, "state_size": 8, "n_groups": 1, "chunk_size": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm3": {"num_hidden_layers": 5, "sliding_window": WINDOW},
    "lara_mini": {**_DELTA, **_EXPERTS, "num_hidden_layers": 5, "sliding_window": WINDOW},
}

CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def tiny_model(family="llama", *, seed=0, **config):
    """A stock transformers model in float32. `config` overrides its settings, and None removes one."""
    if family not in transformers.CONFIG_MAPPING:
        import pytest  # Benchmarks use this file where pytest may be absent.

        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    settings = {**_BASE, **FAMILIES.get(family, {}), **config}
    settings = {name: value for name, value in settings.items() if value is not None}
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(family, **settings), attn_implementation="eager"
        )
        # Random recurrent layers forget within a few tokens, which would hide a lost state.
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight.fill_(-3.0)
            elif name.endswith("dt_bias"):
                weight.fill_(-1.0)
            elif re.search(r"conv(1d)?\.weight|sinks", name):
                weight.normal_(0, 0.5)
    return model.eval().requires_grad_(False)


def tiny_tokenizer():
    """One token per byte, so that characters span tokens, and pairs of letters to fill the vocabulary."""
    special = ["<pad>", "<s>", "</s>"]
    pieces = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    merges = [(a, b) for a in "tnshrdlm" for b in "eaoiuycg"][: VOCAB_SIZE - len(pieces)]
    vocab = {piece: i for i, piece in enumerate(pieces + [a + b for a, b in merges])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE,
    )


def save_tiny_model(folder, family="llama", *, seed=0, **config):
    """Save `tiny_model` with `tiny_tokenizer`, and return the folder."""
    transformers.utils.logging.disable_progress_bar()
    tiny_model(family, seed=seed, **config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return Path(folder)


def random_tokens(count, seed=0):
    """Ids of the tiny vocabulary, none of them special."""
    return torch.randint(3, VOCAB_SIZE, (count,), generator=torch.Generator().manual_seed(seed)).tolist()
