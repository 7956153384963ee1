"""A tiny configuration for each family, in the keys of its publisher's `config.json`. Heads keep their real widths."""

from dataclasses import dataclass, field
from typing import Any

WIDTH = 256
VOCABULARY = 1024
BLOCKS = 4

CHATML = ("<|im_end|>",)
QKV, GATE_UP = "--fuse-qkv", "--fuse-gate-up-exps"

Config = dict[str, Any]
Shapes = dict[str, tuple[int, ...] | str]


@dataclass(frozen=True)
class Draft:
    """An MTP block, which transformers does not build. It is modelled on the last block of the trunk."""

    prefix: str
    # Its further tensors: a shape, or the end of the names of the trunk's tensors to model them on.
    tensors: Shapes
    # What the last block has and it lacks.
    without: tuple[str, ...] = ()
    # The converter writes it only as a side file.
    apart: bool = False


@dataclass(frozen=True)
class Family:
    name: str
    model_class: str
    config: Config
    # Among llama.cpp's templates.
    template: str
    # The end of a turn, and the further special tokens that are not spelled `<|...|>` in the template.
    tokens: tuple[str, ...] = CHATML
    # None for a vocabulary of characters, as SentencePiece makes.
    pre_tokenizer: str | None = "qwen2"
    draft: Draft | None = None
    encoder: Config | None = None
    # The converter's options that merge matrices, as far as llama.cpp runs the result.
    fusions: tuple[str, ...] = (QKV,)
    # Factors for the weights whose names end so, which keep scores and logits near 1.
    gains: dict[str, float] = field(default_factory=dict)
    # Keys beside the configurations of the text and the encoder.
    outer: Config = field(default_factory=dict)


def rope(base: float, **more: Any) -> Config:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": base, **more}}


COMMON: Config = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_hidden_layers": BLOCKS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
DENSE = COMMON | {"intermediate_size": 512}
EXPERTS: Config = {"moe_intermediate_size": 256, "num_experts_per_tok": 3, "norm_topk_prob": True}
MIXTRAL = COMMON | {"intermediate_size": 256, "num_local_experts": 4, "num_experts_per_tok": 2}
LLAMA3_ROPE: Config = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}

HYBRID: Config = {
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "full_attention_interval": 2,
    "layer_types": ["linear_attention", "full_attention"] * 2,
}
QWEN_EXPERTS = EXPERTS | {"num_experts": 6, "shared_expert_intermediate_size": 256}
QWEN35 = (
    HYBRID
    | rope(1e7, partial_rotary_factor=0.25, mrope_section=[11, 11, 10], mrope_interleaved=True)
    | {"mtp_num_hidden_layers": 1}
)
QWEN_ENCODER: Config = {
    "depth": 2,
    "hidden_size": 288,
    "num_heads": 4,
    "intermediate_size": 336,
    "out_hidden_size": WIDTH,
    "num_position_embeddings": 64,
    "deepstack_visual_indexes": [],
}
QWEN_DRAFT = Draft(
    "mtp.layers.0.",
    {"mtp.fc.weight": (WIDTH, 2 * WIDTH)}
    | {f"mtp.{name}.weight": (WIDTH,) for name in ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"]},
)
QWEN4: Config = {
    "hc_lowrank": 64,
    "ple_layer_ids": [3],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 500,
    "split_ngram_parts": 4,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 128,
    "indexer_compress_ratio": 4,
    "output_gate_type": "sigmoid",
}
QWEN4_DRAFT = Draft(
    "mtp.layers.0.",
    {
        "mtp.fc_embedding.weight": (WIDTH, WIDTH),
        "mtp.fc_hidden.weight": (WIDTH, WIDTH),
        "mtp.pre_fc_norm_embedding.weight": (WIDTH,),
        "mtp.pre_fc_norm_hidden.weight": (4 * WIDTH,),
        "mtp.hyper_connection_mixer.": "model.hyper_connection_mixer.",
    },
)

GEMMA: Config = DENSE | {
    "head_dim": 256,
    "global_head_dim": 512,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 64,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "pad_token_id": 0,
}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 96}
GEMMA_SHARING: Config = {
    "attention_k_eq_v": False,
    "num_key_value_heads": 1,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 64,
    "vocab_size_per_layer_input": VOCABULARY,
}
GEMMA_ENCODER: Config = {
    "num_hidden_layers": 2,
    "hidden_size": 288,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 72,
    "intermediate_size": 336,
    "position_embedding_size": 320,
}
GEMMA_UNIFIED = {"mm_embed_dim": WIDTH, "output_proj_dims": WIDTH}
MINICPM_ENCODER: Config = {
    "num_hidden_layers": 3,
    "hidden_size": 288,
    "num_attention_heads": 4,
    "intermediate_size": 336,
    "patch_size": 14,
    "image_size": 980,
}
MINICPM_TOKENS = (*CHATML, "<image>", "</image>", "<slice>", "</slice>", "<image_id>", "</image_id>")
GEMMA_TOKENS = ("<turn|>", "<|turn>", "<|channel>", "<channel|>", "<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>")
GEMMA_GAINS = {"q_norm.weight": 0.25, "k_norm.weight": 0.25, "router.scale": 16.0, "layernorm.weight": 0.5}

GLM = DENSE | EXPERTS | {"n_routed_experts": 6, "routed_scaling_factor": 2.5, "num_nextn_predict_layers": 1}
GLM_TOKENS = ("<|endoftext|>", "[gMASK]", "<sop>")
GLM_BLOCK = f"model.layers.{BLOCKS}."
GLM_JOIN: Shapes = {f"{GLM_BLOCK}eh_proj.weight": (WIDTH, 2 * WIDTH)}
GLM_JOIN |= {f"{GLM_BLOCK}{name}.weight": (WIDTH,) for name in ["enorm", "hnorm", "shared_head.norm"]}
GLM_TABLES: Shapes = {f"{GLM_BLOCK}{name}.weight": (VOCABULARY, WIDTH) for name in ["embed_tokens", "shared_head.head"]}
LATENT: Config = {"num_key_value_heads": 4, "q_lora_rank": 256, "kv_lora_rank": 512, "first_k_dense_replace": 1}
YARN: Config = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
DEEPSEEK3 = {"n_routed_experts": 8, "n_group": 4, "topk_group": 3, "scoring_func": "sigmoid"}
DEEPSEEK_TOKENS = ("<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>")  # noqa: RUF001
NEMOTRON: Config = {
    "layers_block_type": ["mamba", "moe", "attention", "moe"],
    "mamba_num_heads": 8,
    "mamba_head_dim": 64,
    "n_groups": 2,
    "n_routed_experts": 6,
    "moe_shared_expert_intermediate_size": 512,
    "routed_scaling_factor": 2.5,
}
GLM5: Config = {
    "num_key_value_heads": 4,
    "q_lora_rank": 256,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "first_k_dense_replace": 1,
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "linear_attn_config": {"num_heads": 4, "head_dim": 128, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0},
    "mla_use_nope": True,
    "index_n_heads": 16,
    "index_topk": 128,
    "index_kpool": 4,
}

DEEPSEEK4: Config = {
    "num_key_value_heads": 1,
    "q_lora_rank": 256,
    "qk_rope_head_dim": 64,
    "o_groups": 2,
    "o_lora_rank": 128,
    "n_routed_experts": 6,
    "num_hash_layers": 1,
    "compress_ratios": [0, 4, 128, 4, 0],
    "sliding_window": 64,
    "index_n_heads": 16,
    "index_topk": 32,
    "rope_theta": 1e4,
    "rope_scaling": {
        "type": "yarn",
        "factor": 8.0,
        "original_max_position_embeddings": 1024,
        "beta_fast": 32,
        "beta_slow": 1,
    },
}
DEEPSEEK4_DRAFT = Draft(
    "mtp.0.",
    {
        "mtp.0.e_proj.weight": (WIDTH, WIDTH),
        "mtp.0.h_proj.weight": (WIDTH, WIDTH),
        "mtp.0.hc_head_": "hc_head_",
        **{f"mtp.0.{name}.weight": (WIDTH,) for name in ["enorm", "hnorm", "norm"]},
    },
    without=("compressor", "indexer"),
    apart=True,
)

FAMILIES = [
    Family(
        "llama",
        "LlamaForCausalLM",
        DENSE | rope(5e5, rope_type="llama3", original_max_position_embeddings=256, **LLAMA3_ROPE),
        "meta-llama-Llama-3.1-8B-Instruct",
        ("<|eot_id|>",),
        "llama-bpe",
    ),
    Family(
        "llama-mixtral",
        "MixtralForCausalLM",
        MIXTRAL | rope(1e6),
        "mistralai-Mistral-Nemo-Instruct-2407",
        ("</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
        None,
    ),
    Family(
        "granitemoe",
        "GraniteMoeForCausalLM",
        MIXTRAL
        | {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "attention_multiplier": 0.125}
        | {"logits_scaling": 6.0, "tie_word_embeddings": True},
        "ibm-granite-granite-3.3-2B-Instruct",
        ("<|end_of_text|>",),
        "refact",
        gains={"embed_tokens.weight": 0.1, "model.norm.weight": 40.0},
    ),
    Family(
        "qwen3",
        "Qwen3ForCausalLM",
        DENSE | rope(1e6) | {"head_dim": 128, "tie_word_embeddings": True},
        "Qwen-Qwen3-0.6B",
    ),
    Family(
        "qwen3moe",
        "Qwen3MoeForCausalLM",
        DENSE | EXPERTS | rope(1e7) | {"head_dim": 128, "num_experts": 6},
        "Qwen3-Coder",
    ),
    Family(
        "qwen3next",
        "Qwen3NextForCausalLM",
        DENSE | HYBRID | QWEN_EXPERTS | rope(1e7, partial_rotary_factor=0.25),
        "Qwen3-Coder",
        draft=QWEN_DRAFT,
        fusions=(QKV, GATE_UP),
    ),
    *(
        Family(
            name,
            f"{model}ForConditionalGeneration",
            config,
            "Qwen3.5-4B",
            CHATML,
            "qwen35",
            draft,
            QWEN_ENCODER,
            fusions,
        )
        for name, model, config, draft, fusions in [
            ("qwen35", "Qwen3_5", DENSE | QWEN35, QWEN_DRAFT, (QKV,)),
            ("qwen35moe", "Qwen3_5Moe", COMMON | QWEN35 | QWEN_EXPERTS, QWEN_DRAFT, (QKV, GATE_UP)),
            ("qwen4exp", "Qwen4Exp", COMMON | QWEN35 | QWEN_EXPERTS | QWEN4, QWEN4_DRAFT, (GATE_UP,)),
        ]
    ),
    Family(
        "lfm2moe",
        "Lfm2MoeForCausalLM",
        DENSE | EXPERTS | {"num_experts": 6, "num_dense_layers": 1, "layer_types": ["conv", "full_attention"] * 2},
        "LFM2.5-8B-A1B",
        pre_tokenizer="lfm2",
    ),
    *(
        Family(
            name,
            f"{kind}ForConditionalGeneration",
            config,
            "google-gemma-4-31B-it",
            (*GEMMA_TOKENS, "<|image>", "<image|>"),
            None,
            encoder=encoder,
            outer={"audio_config": {"audio_embed_dim": 64}} if kind == "Gemma4Unified" else {},
            gains=GEMMA_GAINS,
        )
        for name, kind, config, encoder in [
            ("gemma4", "Gemma4", GEMMA | GEMMA_EXPERTS, GEMMA_ENCODER | {"standardize": True}),
            ("gemma4-dense", "Gemma4Unified", GEMMA, GEMMA_UNIFIED),
            ("gemma4-e", "Gemma4", GEMMA | GEMMA_SHARING, GEMMA_ENCODER | {"use_clipped_linears": True}),
        ]
    ),
    *(
        Family(
            f"minicpmv{version}",
            f"MiniCPMV{version}ForConditionalGeneration",
            config | QWEN35 | {"model_type": kind},
            "Qwen3.5-4B",
            MINICPM_TOKENS,
            "qwen35",
            encoder=MINICPM_ENCODER,
            outer={"insert_layer_id": 1},
        )
        for version, kind, config in [
            ("4_6", "qwen3_5_text", DENSE),
            ("4_7", "qwen3_5_moe_text", COMMON | QWEN_EXPERTS),
        ]
    ),
    Family(
        "deepseek4",
        "DeepseekV4ForCausalLM",
        COMMON | EXPERTS | DEEPSEEK4,
        "deepseek-ai-DeepSeek-V4",
        (*DEEPSEEK_TOKENS, "｜DSML｜"),  # noqa: RUF001
        "joyai-llm",
        DEEPSEEK4_DRAFT,
    ),
    Family(
        "glm4moe",
        "Glm4MoeForCausalLM",
        GLM | rope(1e6, partial_rotary_factor=0.5) | {"head_dim": 128, "attention_bias": True, "use_qk_norm": True},
        "GLM-4.6",
        GLM_TOKENS,
        "glm4",
        Draft(GLM_BLOCK, GLM_JOIN | GLM_TABLES),
    ),
    Family(
        "glm5-next",
        "Glm5NextForConditionalGeneration",
        GLM | GLM5,
        "GLM-4.7-Flash",
        GLM_TOKENS,
        "glm5",
        Draft(GLM_BLOCK, GLM_JOIN, without=("hc_",)),
    ),
    Family(
        "minimax-m2",
        "MiniMaxM2ForCausalLM",
        MIXTRAL | rope(5e6, partial_rotary_factor=0.5) | {"rotary_dim": 64, "scoring_func": "sigmoid"},
        "MiniMax-M2",
        ("[e~[", "]~b]", "]~!b["),
        "minimax-m2",
    ),
    Family(
        "gpt-oss",
        "GptOssForCausalLM",
        # llama.cpp always rounds the ends of YaRN's ramp.
        MIXTRAL | rope(1.5e5, **YARN, truncate=True) | {"head_dim": 64, "sliding_window": 64, "num_experts_per_tok": 3},
        "openai-gpt-oss-120b",
        ("<|return|>",),
        "gpt-4o",
    ),
    Family(
        "deepseek2",
        "DeepseekV3ForCausalLM",
        GLM | LATENT | DEEPSEEK3 | rope(1e4, **YARN, mscale=1.0, mscale_all_dim=1.0) | {"num_nextn_predict_layers": 0},
        # DeepSeek-V3's template leaves the tools out, so Strata lists them and llama.cpp does not.
        "moonshotai-Kimi-K2",
        CHATML,
        "deepseek-v3",
        fusions=(),
    ),
    Family(
        "deepseek2-glm",
        "Glm4MoeLiteForCausalLM",
        # Without this key, llama.cpp knows GLM-4.7-Flash's sigmoid by the model's size.
        GLM | LATENT | rope(1e6) | {"scoring_func": "sigmoid"},
        "GLM-4.7-Flash",
        GLM_TOKENS,
        "glm4",
        Draft(GLM_BLOCK, GLM_JOIN | GLM_TABLES),
        fusions=(),
    ),
    Family(
        "nemotron_h_moe",
        "NemotronHForCausalLM",
        DENSE | EXPERTS | NEMOTRON,
        "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
        pre_tokenizer="pixtral",
    ),
]
