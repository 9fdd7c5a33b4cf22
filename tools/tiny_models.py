"""Builds a tiny model of any language model in transformers, by shrinking its default configuration."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

VOCABULARY = 96
MOST_ELEMENTS = 20_000_000  # of parameters and buffers

_NAMES_BY_SIZE = {
    128: """max_position_embeddings n_positions n_ctx max_seq_len max_sequence_length max_target_positions
        max_source_positions context_length original_max_position_embeddings seq_length model_max_length""",
    VOCABULARY: """vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size
        entity_vocab_size pronunciation_vocab_size shape_vocab_size unpadded_vocab_size
        encoder_hash_byte_group_vocab ngram_vocab_size_base""",
    48: """intermediate_size ffn_dim ffn_hidden_size n_inner d_inner d_ff dff dim_ff hidden_dim mlp_dim
        encoder_ffn_dim decoder_ffn_dim intermediate_size_mlp dense_intermediate_size feed_forward_size
        block_ff_dim mlp_only_intermediate_size""",
    32: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim
        attention_hidden_size lru_width input_embedding_size output_embedding_size pooler_hidden_size
        d_latents projection_dim true_hidden_size intra_bottleneck_size entity_emb_size block_dim
        hidden_size_global ple_embed_dim""",
    16: """head_dim d_head head_size kv_channels attention_head_size attention_head_dim v_head_dim qk_head_dim
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size shared_experts_intermediate_size kv_lora_rank q_lora_rank
        linear_key_head_dim linear_value_head_dim linear_head_dim hidden_size_per_layer_input global_head_dim
        index_head_dim indexer_head_dim swa_head_dim mamba_d_head mamba_head_dim mamba_headdim
        index_n_heads indexer_n_heads""",  # with fewer, an indexer's scores tie, and topk may take either
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size chunk_size
        mamba_chunk_size mamba_dt_rank sliding_window attention_chunk_size window_size attention_window_size
        laurel_rank num_latents adapter_rank index_topk indexer_budget hc_lowrank""",
    4: """mamba_n_heads mamba_num_heads n_mamba_heads num_experts num_local_experts n_routed_experts
        moe_num_experts""",
    2: """num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads
        decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads num_key_value_heads
        num_kv_heads linear_num_heads linear_num_key_heads linear_num_value_heads
        num_self_attention_heads num_cross_attention_heads num_global_key_value_heads
        num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k top_k_experts zero_expert_num
        indexer_compress_ratio conf_num_hidden_layers num_blocks""",
    1: """n_shared_experts n_group num_expert_group topk_group n_groups mamba_n_groups first_k_dense_replace
        num_dense_layers index_num_heads indexer_kv_heads""",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_DEPTHS = (
    *("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "decoder_layers", "depth"),
    *("num_encoder_layers", "num_decoder_layers", "num_self_attends_per_block"),
)
# Some default configurations leave these open, though their models need them.
_NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_shared_experts")
_RANDOM = ("drop", "jitter", "noise")

_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_ZAMBA = {"attention_hidden_size": 64, "attention_head_dim": 32}
_SETTINGS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"use_cache": False},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}},
    "cpmant": {"init_std": 0.05},  # at its own 1.0, eager in float32 and in float64 part ways
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 10000.0, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1, "num_hidden_layers": 3}
    | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    "dots3_note_text": {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_qk_nope_head_dim": 8}
    | {f"swa_{name}": 16 for name in ("q_lora_rank", "kv_lora_rank", "head_dim", "v_head_dim")},
    "esm": {"pad_token_id": 0, "mask_token_id": 3},
    "falcon_h1": {"mamba_d_ssm": 32},
    "gemma3n_vision": {"architecture": "test_efficientnet"},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "qwen4_moe_text": {"indexer_n_heads": 16},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"], "local_attn_chunk_length": 4},
    "xlstm": {"mode": "train", "chunk_size": 4, "use_cache": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA | {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
    "zamba2": _ZAMBA | {"hybrid_layer_ids": [1], "kv_channels": 16},
}
"""By model type: what the rules above cannot tell."""

_OTHER_LABELS = ("git", "musicgen_decoder", "musicgen_melody_decoder", "perceiver")


def language_models() -> list[str]:
    tables = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return sorted({name for table in tables for name in table.values()}, key=str.lower)


def _kept_layers(defaults: dict[str, Any], depth: int) -> list[int]:
    """The first of each kind, and at least two."""
    tables = [each for each in defaults.values() if isinstance(each, (list, tuple)) and len(each) == depth]
    kinds = [repr([table[layer] for table in tables]) for layer in range(depth)]
    firsts = sorted({kinds.index(kind) for kind in kinds})[:4]
    return firsts if len(firsts) > 1 else [0, 0]


def _shrunk(config: Any) -> dict[str, Any]:
    defaults = vars(config)
    depth = next((defaults[name] for name in _DEPTHS if type(defaults.get(name)) is int), 0)
    layers = _kept_layers(defaults, depth)
    settings: dict[str, Any] = {"vocab_size": VOCABULARY} if "vocab_size" in defaults else {}
    for name, value in defaults.items():
        if isinstance(value, transformers.PretrainedConfig):
            settings[name] = {"model_type": value.model_type} | _shrunk(value)
        elif type(value) is int and name in _DEPTHS:
            settings[name] = len(layers)
        elif type(value) is int and name in _SIZES:
            settings[name] = min(value, _SIZES[name])
        elif value is None and name in _SIZES and (name in _NEEDED or name.startswith("indexer_")):
            settings[name] = _SIZES[name]
        elif type(value) is int and name.endswith(("token_id", "token_index")) and value >= VOCABULARY:
            settings[name] = 0 if name.startswith("pad") else 1
        elif type(value) is float and any(word in name for word in _RANDOM):
            settings[name] = 0.0
        elif isinstance(value, (list, tuple)) and len(value) == depth > 2:
            settings[name] = [_SIZES.get(name, value[layer]) for layer in layers]
    if defaults.get("qk_rope_head_dim") and defaults.get("head_dim") == defaults["qk_rope_head_dim"]:
        settings["head_dim"] = settings["qk_rope_head_dim"]
    return settings | _SETTINGS.get(config.model_type, {})


def build(name: str) -> nn.Module:
    """It is seeded, in training mode, and draws nothing that affects its result."""
    kind = getattr(transformers, name)
    default = kind.config_class()
    is_causal = name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    role = {"is_decoder": True} if is_causal and hasattr(default, "is_decoder") else {}
    with torch.device("meta"):
        ghost = kind(kind.config_class(**_shrunk(default) | role))
    elements = sum(each.numel() for each in (*ghost.parameters(), *ghost.buffers()))
    if elements > MOST_ELEMENTS:
        raise MemoryError(f"it still has {elements:,} elements")
    torch.manual_seed(0)
    model: nn.Module = kind(kind.config_class(**_shrunk(default) | role))
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.any():  # zeros would hide what they scale
                parameter.normal_(std=0.05)
    return model.train()


def batches(lengths: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """Random tokens, and the mask of those that are no padding."""
    generator = torch.Generator().manual_seed(0)
    for length in lengths:
        mask = torch.arange(length) < length - 2 * torch.arange(3)[:, None]
        yield torch.randint(4, VOCABULARY, mask.shape, generator=generator), mask.long()


def loss_of(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    """The model's own loss, unless that wants other labels than a token for each token."""
    takes = inspect.signature(type(model).forward).parameters
    inputs = {"input_ids": ids} | ({"attention_mask": mask} if "attention_mask" in takes else {})
    labels = ids.where(mask.bool(), -100)
    if model.config.model_type in _OTHER_LABELS:
        return nn.functional.cross_entropy(model(**inputs).logits[:, : ids.shape[1]].mT, labels)
    loss: Tensor = model(**inputs, labels=labels).loss
    return loss
