//! One layer of each kind of attention that is not plain, at the shapes of the model that has it.

use super::{embed, finish, norm, tensor, vector};
use strata_gguf::WeightType;
use strata_ops::kv::KvFormat;
use strata_ops::*;

/// A kind of layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layer {
    DeepSeek,
    GemmaWindow,
    GemmaGlobal,
    FlashNext,
    Glm,
    Latent,
}

impl Layer {
    pub const ALL: [Self; 6] =
        [Self::DeepSeek, Self::GemmaWindow, Self::GemmaGlobal, Self::FlashNext, Self::Glm, Self::Latent];

    pub fn program(self, kv: KvFormat) -> (Program, Limits) {
        let mut layer = Builder::default();
        let rope = |pairing, offset, pairs| Rope { pairing, offset, frequencies: vec![1.0; pairs], positions: None };
        let bare = Some(Norm { weight: None, eps: 1e-6 });
        let keys = |cells| CacheSpec { heads: 1, width: 512, holds: Holds::Keys, cells };
        let op = match self {
            Self::DeepSeek => {
                let selection = Some(layer.select(64, 2, &rope(Pairing::Adjacent, 64, 32)));
                let rope = rope(Pairing::Adjacent, 448, 32);
                let mask = AttentionMask::WithPooled { cache: layer.pool(keys(Cells::Pooled(4)), 2, &rope), selection };
                let op = layer.attend(64, keys(Cells::Window(128)), false, rope);
                Attend { mask, q_norm: bare, sinks: Some(vector("sinks", 64)), ..op }
            }
            Self::GemmaWindow => {
                let cache = CacheSpec { cells: Cells::Window(1024), ..CacheSpec::full(8, 256) };
                Attend { v_norm: bare, ..layer.attend(16, cache, false, rope(Pairing::Halves, 0, 128)) }
            }
            Self::GemmaGlobal => Attend {
                v_norm: bare,
                ..layer.attend(16, CacheSpec::full(2, 512), false, rope(Pairing::Halves, 0, 256))
            },
            Self::FlashNext => {
                let rope = rope(Pairing::Halves, 0, 32);
                let mask = AttentionMask::Blocks { selection: layer.select(4, 1, &rope), size: 4 };
                Attend { mask, ..layer.attend(24, CacheSpec::full(2, 256), true, rope) }
            }
            Self::Latent => {
                let cache = CacheSpec { holds: Holds::Latent, ..keys(Cells::Every) };
                layer.attend(20, cache, false, rope(Pairing::Adjacent, 0, 32))
            }
            Self::Glm => {
                let rope = rope(Pairing::Halves, 0, 0);
                let mask = AttentionMask::Blocks { selection: layer.select(32, 1, &rope), size: 4 };
                Attend { mask, q_norm: None, ..layer.attend(64, keys(Cells::Every), false, rope) }
            }
        };
        layer.ops.push(Op::Attend(Box::new(op)));
        finish(layer.program, layer.ops, None, kv)
    }
}

#[derive(Default)]
struct Builder {
    program: Program,
    ops: Vec<Op>,
}

impl Builder {
    fn input(&mut self, width: usize) -> Buffer {
        let buffer = self.program.local(width);
        self.ops.push(embed(&self.program, buffer));
        buffer
    }

    fn attend(&mut self, heads: usize, cache: CacheSpec, gated: bool, rope: Rope) -> Attend {
        let k = self.input(cache.heads * cache.width);
        Attend {
            decoupled: (cache.holds == Holds::Latent)
                .then(|| Decoupled { q: self.input(heads * 256), k: self.input(ROTARY_KEY) }),
            q: self.input(heads * cache.width * (1 + usize::from(gated))),
            k,
            v: k,
            out: Some(self.program.local(heads * cache.width)),
            cache: self.program.add_cache(cache),
            mask: AttentionMask::All,
            heads,
            gated,
            q_norm: Some(norm(cache.width)),
            k_norm: Some(norm(cache.width)),
            v_norm: None,
            rope,
            scale: 0.05,
            sinks: None,
        }
    }

    /// Fills a cache whose cells each pool one group, or two that overlap.
    fn pool(&mut self, spec: CacheSpec, groups: usize, rope: &Rope) -> Cache {
        let (width, cache) = (groups * spec.width, self.program.add_cache(spec));
        let bias = tensor(&format!("places{width}"), &[width, spec.group()], WeightType::F32);
        let op = Pool {
            values: self.input(width),
            value_norm: None,
            scores: Some(PoolScores { scores: self.input(width), bias }),
            norm: Some(norm(spec.width)),
            rope: rope.clone(),
            cache,
            ring: self.program.add_ring(RingSpec { width: 2 * width, reach: groups * spec.group() - 1 }),
        };
        self.ops.push(Op::Pool(Box::new(op)));
        cache
    }

    fn select(&mut self, heads: usize, groups: usize, rope: &Rope) -> Buffer {
        let index = CacheSpec { heads: 1, width: 128, holds: Holds::Index, cells: Cells::Pooled(4) };
        let (cache, out) = (self.pool(index, groups, rope), self.program.stream(512));
        let op = Select { q: self.input(128 * heads), q_norm: None, rope: rope.clone(), weights: None, cache, out };
        self.ops.push(Op::Select(Box::new(op)));
        out
    }
}
