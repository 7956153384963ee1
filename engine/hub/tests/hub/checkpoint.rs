//! Tiny checkpoints whose every value is its own index, so that an import shows where each one went.

use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::path::Path;

pub struct Checkpoint {
    pub config: Value,
    pub tokenizer: Value,
    pub settings: Value,
    /// Shapes in PyTorch's order.
    pub tensors: BTreeMap<String, Vec<usize>>,
}

impl Checkpoint {
    fn new(kind: &str) -> Self {
        let config = json!({
            "model_type": kind, "num_hidden_layers": 1, "hidden_size": 256, "num_attention_heads": 2,
            "num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 8, "vocab_size": 8,
            "max_position_embeddings": 99, "rope_theta": 500.0, "eos_token_id": [3, 4],
        });
        let tokenizer = json!({
            "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
            "added_tokens": [{"id": 3, "content": "<s>", "special": true}, {"id": 4, "content": "<think>"}],
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
        });
        let settings = json!({"bos_token": {"content": "<s>"}, "chat_template": "T"});
        let mut checkpoint = Self { config, tokenizer, settings, tensors: BTreeMap::new() };
        checkpoint.add("model.", &[("embed_tokens.weight", &[8, 256]), ("norm.weight", &[256])]);
        checkpoint
    }

    pub fn add(&mut self, prefix: &str, tensors: &[(&str, &[usize])]) {
        self.tensors.extend(tensors.iter().map(|(name, shape)| (format!("{prefix}{name}"), shape.to_vec())));
    }

    fn add_norms(&mut self, block: &str) {
        self.add(block, &[("input_layernorm.weight", &[256]), ("post_attention_layernorm.weight", &[256])]);
    }

    fn add_attention(&mut self, block: &str, query_rows: usize) {
        self.add_norms(block);
        self.add(block, &[("self_attn.q_proj.weight", &[query_rows, 256]), ("self_attn.k_proj.weight", &[16, 256])]);
        self.add(block, &[("self_attn.v_proj.weight", &[16, 256]), ("self_attn.o_proj.weight", &[256, 32])]);
    }

    fn add_ffn(&mut self, prefix: &str, [gate, up, down]: [&str; 3]) {
        self.add(prefix, &[(gate, &[8, 256]), (up, &[8, 256]), (down, &[256, 8])]);
    }

    fn configure(&mut self, keys: Value) {
        self.config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    }

    pub fn llama() -> Self {
        let mut checkpoint = Self::new("llama");
        checkpoint.add_attention("model.layers.0.", 32);
        checkpoint.add_ffn("model.layers.0.mlp.", PROJECTIONS);
        checkpoint
    }

    pub fn mixtral() -> Self {
        let mut checkpoint = Self::new("mixtral");
        checkpoint.configure(json!({"num_local_experts": 2, "num_experts_per_tok": 1}));
        checkpoint.add_attention("model.layers.0.", 32);
        checkpoint
            .add("", &[("lm_head.weight", &[8, 256]), ("model.layers.0.block_sparse_moe.gate.weight", &[2, 256])]);
        for expert in 0..2 {
            let prefix = format!("model.layers.0.block_sparse_moe.experts.{expert}.");
            checkpoint.add_ffn(&prefix, ["w1.weight", "w3.weight", "w2.weight"]);
        }
        checkpoint
    }

    pub fn granite() -> Self {
        let mut checkpoint = Self::new("granitemoe");
        checkpoint.configure(json!({"num_local_experts": 2, "num_experts_per_tok": 1, "logits_scaling": 6.0}));
        checkpoint.add_attention("model.layers.0.", 32);
        checkpoint.add(
            "model.layers.0.block_sparse_moe.",
            &[
                ("router.layer.weight", &[2, 256]),
                ("input_linear.weight", &[2, 16, 256]),
                ("output_linear.weight", &[2, 256, 8]),
            ],
        );
        checkpoint
    }

    /// One DeltaNet block with 2 key heads and 6 value heads of 4, a draft block, and a vision encoder.
    pub fn qwen() -> Self {
        let mut checkpoint = Self::new("qwen3_5_moe_text");
        checkpoint.configure(json!({
            "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8,
            "shared_expert_intermediate_size": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 6,
            "linear_key_head_dim": 4, "linear_value_head_dim": 4, "rope_parameters": {"rope_theta": 7.0},
        }));
        checkpoint.config = json!({"model_type": "qwen3_5_moe", "text_config": checkpoint.config});
        let (block, draft) = ("model.language_model.layers.0.", "mtp.layers.0.");
        checkpoint.add_norms(block);
        let delta = format!("{block}linear_attn.");
        checkpoint
            .add(&delta, &[("in_proj_qkv.weight", &[40, 256]), ("in_proj_z.weight", &[24, 256]), ("A_log", &[6])]);
        checkpoint.add(&delta, &[("in_proj_a.weight", &[6, 256]), ("in_proj_b.weight", &[6, 256]), ("dt_bias", &[6])]);
        checkpoint
            .add(&delta, &[("conv1d.weight", &[40, 1, 4]), ("norm.weight", &[4]), ("out_proj.weight", &[256, 24])]);
        checkpoint.add(block, &[("mlp.experts.gate_up_proj", &[2, 16, 256]), ("mlp.experts.down_proj", &[2, 256, 8])]);
        checkpoint.add_attention(draft, 64);
        checkpoint.add(draft, &[("self_attn.q_norm.weight", &[16]), ("self_attn.k_norm.weight", &[16])]);
        (0..2).for_each(|expert| checkpoint.add_ffn(&format!("{draft}mlp.experts.{expert}."), PROJECTIONS));
        for block in [block, draft] {
            checkpoint.add(block, &[("mlp.gate.weight", &[2, 256]), ("mlp.shared_expert_gate.weight", &[1, 256])]);
            checkpoint.add_ffn(&format!("{block}mlp.shared_expert."), PROJECTIONS);
        }
        checkpoint.add("mtp.pre_fc_norm_", &[("embedding.weight", &[256]), ("hidden.weight", &[256])]);
        checkpoint
            .add("", &[("mtp.fc.weight", &[256, 512]), ("mtp.norm.weight", &[256]), ("model.visual.patch", &[3])]);
        checkpoint
    }

    /// The value at `index` of the tensor whose name ends in `suffix`. Each tensor starts at a sixty-fourth of its own.
    pub fn value(&self, suffix: &str, index: usize) -> f32 {
        index as f32 + self.tensors.keys().position(|name| name.ends_with(suffix)).unwrap() as f32 / 64.0
    }

    /// Every file, with the tensors dealt over two shards.
    pub fn files(&self) -> BTreeMap<String, Vec<u8>> {
        let (mut files, mut index) = (BTreeMap::new(), json!({}));
        for shard in 0..2 {
            let (file, mut header, mut data) = (format!("model-{shard}.safetensors"), json!({}), Vec::new());
            for (name, shape) in self.tensors.iter().skip(shard).step_by(2) {
                let (start, first) = (data.len(), self.value(name, 0));
                data.extend(
                    (0..shape.iter().product::<usize>()).flat_map(|index| (first + index as f32).to_le_bytes()),
                );
                header[name] = json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]});
                index["weight_map"][name] = file.as_str().into();
            }
            let header = header.to_string().into_bytes();
            files.insert(file, [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat());
        }
        let texts = [
            ("config.json", &self.config),
            ("tokenizer.json", &self.tokenizer),
            ("tokenizer_config.json", &self.settings),
            ("model.safetensors.index.json", &index),
        ];
        files.extend(texts.map(|(name, json)| (name.into(), json.to_string().into_bytes())));
        files
    }

    pub fn write(&self, folder: &Path) {
        std::fs::create_dir_all(folder).unwrap();
        self.files().iter().for_each(|(name, bytes)| std::fs::write(folder.join(name), bytes).unwrap());
    }
}

const PROJECTIONS: [&str; 3] = ["gate_proj.weight", "up_proj.weight", "down_proj.weight"];
