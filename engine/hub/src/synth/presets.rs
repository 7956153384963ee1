//! The presets, read from the files in `presets/`. docs/adding-a-model.md gives their format.
//!
//! A preset holds keys, and says how strong its seeded tensors are. Which tensors it has, and their shapes, follow from
//! its architecture. The small ones differ in every number that they can, so that no constant passes for a key.

use super::mix::Mix;
use crate::part::{Part, Role, matches, stem};
use serde::Deserialize;
use std::collections::HashMap;
use std::sync::LazyLock;
use strata_gguf::{Metadata, Value};
use strata_models::{Choices, block_of};
use toml::Table;

const FILES: [&str; 13] = [
    include_str!("../../presets/qwen35.toml"),
    include_str!("../../presets/llama.toml"),
    include_str!("../../presets/qwen4exp.toml"),
    include_str!("../../presets/lfm2moe.toml"),
    include_str!("../../presets/gemma4.toml"),
    include_str!("../../presets/deepseek4.toml"),
    include_str!("../../presets/glm5-next.toml"),
    include_str!("../../presets/qwen3.toml"),
    include_str!("../../presets/glm4moe.toml"),
    include_str!("../../presets/minimax-m2.toml"),
    include_str!("../../presets/gpt-oss.toml"),
    include_str!("../../presets/deepseek2.toml"),
    include_str!("../../presets/nemotron_h_moe.toml"),
];

pub(super) static PRESETS: LazyLock<Vec<Preset>> = LazyLock::new(|| FILES.into_iter().flat_map(read).collect());

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Preset {
    pub(super) name: String,
    title: String,
    architecture: String,
    /// Without the architecture's prefix.
    keys: Table,
    pub(super) pre_tokenizer: String,
    /// Tokens that it has besides the usual ones.
    #[serde(default)]
    pub(super) markers: Vec<String>,
    /// Whether it is for speed and memory, and not for oracles. Its head is then never tied, since a tied head cannot
    /// tell a token's successor from its predecessor.
    #[serde(default)]
    pub(super) planted: bool,
    #[serde(default)]
    pub(super) mix: Mix,
    /// The tensors that it has, of those that its architecture can do without.
    #[serde(default)]
    has: Vec<String>,
    /// The rows of the tables that no key counts.
    rows: HashMap<String, usize>,
    /// A block's tensors are written in the order of the first pattern that each matches, and the others after them.
    #[serde(default)]
    order: Vec<String>,
    /// Those of the file's `common` table come first. Later rules overrule earlier ones.
    #[serde(default)]
    tensors: Vec<Rule>,
    #[serde(skip)]
    common: Vec<Rule>,
}

/// What sets some tensors apart.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    names: Vec<String>,
    /// By default, all.
    blocks: Option<Vec<usize>>,
    has: Option<bool>,
    role: Option<Role>,
    /// A branch that follows a choice whose last pick counts as much as the others is given 0.3: the cells that an
    /// indexer selects, or experts without a softmax. Two correct engines now and then pick differently, and that must
    /// move the logits by less than an oracle's margin.
    gain: Option<f32>,
    /// How many axes the shape is written with, where a published file has another number than is usual.
    axes: Option<usize>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Key {
    Flag(bool),
    Whole(u32),
    Number(f32),
    Text(String),
    Flags(Vec<bool>),
    Wholes(Vec<i32>),
    Numbers(Vec<f32>),
    Wide { u64: Vec<u64> },
}

/// A preset starts from the earlier one that it is `like`, or else from the file's `common` table.
fn read(file: &str) -> Vec<Preset> {
    let mut tables: HashMap<String, Table> = HashMap::new();
    let (mut presets, mut common) = (Vec::new(), Vec::new());
    for (name, own) in file.parse::<Table>().expect("presets are TOML") {
        let mut own: Table = own.try_into().expect("a preset is a table");
        if name == "common" {
            common = own.remove("tensors").map_or(Vec::new(), |rules| rules.try_into().expect("rules are sound"));
            tables.insert(name, own);
            continue;
        }
        let like = own.remove("like");
        let mut table = tables[like.as_ref().and_then(toml::Value::as_str).unwrap_or("common")].clone();
        for (field, value) in own {
            match (table.get_mut(&field), value) {
                (Some(toml::Value::Table(old)), toml::Value::Table(new)) => old.extend(new),
                (_, value) => drop(table.insert(field, value)),
            }
        }
        table.insert("name".into(), name.clone().into());
        presets.push(Preset { common: common.clone(), ..table.clone().try_into().expect("a preset is sound") });
        tables.insert(name, table);
    }
    presets
}

impl Preset {
    fn key(&self, key: &str) -> Option<Value> {
        Some(match self.keys.get(key)?.clone().try_into().expect("a key is of a known kind") {
            Key::Flag(value) => value.into(),
            Key::Whole(value) => value.into(),
            Key::Number(value) => value.into(),
            Key::Text(value) => value.into(),
            Key::Flags(values) => values.into(),
            Key::Wholes(values) => values.into(),
            Key::Numbers(values) => values.into(),
            Key::Wide { u64: values } => values.into(),
        })
    }

    /// 0 for a key that it lacks.
    pub(super) fn size(&self, key: &str) -> usize {
        self.key(key).and_then(|value| value.as_int()).unwrap_or(0) as usize
    }

    pub(super) fn number(&self, key: &str) -> Option<f32> {
        self.key(key)?.as_f32()
    }

    pub(super) fn vocabulary(&self) -> usize {
        self.rows["token_embd"]
    }

    /// Whether the embedding serves as the head.
    pub(super) fn is_tied(&self) -> bool {
        !self.has("output.weight")
    }

    /// The keys that describe the architecture.
    pub(super) fn metadata(&self) -> Metadata {
        let mut metadata = Metadata::new();
        metadata.set("general.architecture", &*self.architecture).set("general.name", &*self.title);
        for key in self.keys.keys() {
            metadata.set(format!("{}.{key}", self.architecture), self.key(key).expect("it has the key"));
        }
        metadata
    }

    fn rules<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Rule> {
        let is_among = |blocks: &Vec<usize>| block_of(name).is_some_and(|block| blocks.contains(&block));
        self.common.iter().chain(&self.tensors).filter(move |rule| {
            rule.names.iter().any(|pattern| matches(pattern, name)) && rule.blocks.as_ref().is_none_or(is_among)
        })
    }

    fn has(&self, name: &str) -> bool {
        self.rules(name).filter_map(|rule| rule.has).last().unwrap_or(self.has.iter().any(|has| has == stem(name)))
    }

    /// Every tensor, in the file's order.
    pub(super) fn parts(&self) -> Vec<Part> {
        let choices = Choices { has: &|name| self.has(name), rows: &|name| self.rows.get(stem(name)).copied() };
        let tensors = strata_models::outline(&self.metadata(), choices).expect("a preset has its architecture's keys");
        let has_experts = self.size("expert_count") > 0;
        let mut parts: Vec<_> = tensors.into_iter().map(|tensor| self.ruled(Part::new(tensor, has_experts))).collect();
        parts.sort_by_cached_key(|part| {
            (part.block, self.order.iter().take_while(|pattern| !matches(pattern, &part.name)).count())
        });
        parts
    }

    fn ruled(&self, mut part: Part) -> Part {
        for rule in self.rules(&part.name.clone()) {
            (part.role, part.gain) = (rule.role.unwrap_or(part.role), rule.gain.unwrap_or(part.gain));
            if let Some(axes) = rule.axes {
                let outer = part.shape.drain(axes - 1..).product();
                part.shape.push(outer);
            }
        }
        part
    }
}
