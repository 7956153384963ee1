//! Files of random experts, and the bytes that each should have in a slot.

use std::path::Path;
use strata_experts::{Store, StoreOptions};
use strata_gguf::{Gguf, Metadata, Rng, TensorInfo, WeightType, Writer};
use strata_ops::experts::{ExpertId, ExpertLayer, ExpertTable};
use strata_ops::{BatchKind, Stack, tile};
use tempfile::TempDir;

pub struct Model {
    pub table: ExpertTable,
    pub folder: TempDir,
    /// The three matrices of every expert, in tiles.
    tiles: Vec<Vec<[Vec<u8>; 3]>>,
}

impl Model {
    /// Tiny experts, whose rows do not fill their last tile.
    pub fn new(types: &[WeightType], per_layer: usize) -> Self {
        Self::with(types, per_layer, [32, 19], 1)
    }

    /// A layer for each type, in two shards. Gate and up share a tensor, which lies in another shard than down.
    pub fn with(types: &[WeightType], per_layer: usize, [columns, rows]: [usize; 2], seed: u64) -> Self {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let infos = |name: &str, rows: usize| -> Vec<TensorInfo> {
            let info = |(layer, &ty)| TensorInfo::new(format!("{name}.{layer}"), [columns, rows, per_layer], ty);
            types.iter().enumerate().map(info).collect()
        };
        let (both, down) = (infos("both", 2 * rows), infos("down", rows));
        let mut writer = Writer::create_split(folder.path().join("model"), &Metadata::new(), &[&both, &down]).unwrap();
        let mut rng = Rng::new(seed);
        for info in both.iter().chain(&down) {
            let mut bytes = vec![0; info.bytes()];
            rng.fill(&mut bytes);
            writer.write(&bytes).unwrap();
        }
        let file = Gguf::open(writer.finish().unwrap()).unwrap();
        let stack = |info: &TensorInfo, rows| Stack { rows, ..file.tensor(&info.name).unwrap().clone().into() };
        let layer =
            |(both, down)| ExpertLayer::new([stack(both, 0..rows), stack(both, rows..2 * rows), stack(down, 0..rows)]);
        let table = ExpertTable { layers: both.iter().zip(&down).map(layer).collect(), per_layer, used: 2 };
        let pack = |stack: &Stack, index| {
            let matrix = stack.matrix(index);
            let mut tiles = vec![0; matrix.tiled_bytes()];
            tile::pack(stack.tensor.ty, columns, matrix.data(), &mut tiles);
            tiles
        };
        let experts = |layer: &ExpertLayer| {
            (0..per_layer).map(|index| [0, 1, 2].map(|part| pack(&layer.stacks[part], index))).collect()
        };
        Self { tiles: table.layers.iter().map(experts).collect(), table, folder }
    }

    pub fn in_ram(&self, ram_slots: usize) -> Store {
        Store::open(&self.table, &StoreOptions { ram_slots, threads: 2, ..Default::default() }).unwrap()
    }

    pub fn ids(&self) -> impl Iterator<Item = ExpertId> + use<> {
        let per_layer = self.table.per_layer;
        (0..self.table.total()).map(move |key| ExpertId { layer: key / per_layer, index: key % per_layer })
    }

    pub fn bytes(&self, id: ExpertId) -> usize {
        self.table.layers[id.layer].bytes
    }

    #[track_caller]
    pub fn check(&self, id: ExpertId, slot: &[u8]) {
        assert_eq!(slot.len(), self.bytes(id));
        for (tiles, offset) in self.tiles[id.layer][id.index].iter().zip(self.table.layers[id.layer].offsets.clone()) {
            assert!(slot[offset..][..tiles.len()] == tiles[..], "the slot does not hold {id:?}");
        }
    }

    /// Visits experts, and checks that each comes once with its own bytes. Returns the waves.
    pub fn acquire(&self, store: &mut Store, layer: usize, experts: &[usize], kind: BatchKind) -> Vec<Vec<usize>> {
        let mut waves: Vec<Vec<usize>> = Vec::new();
        let record = |wave: &[(usize, &[u8])]| {
            wave.iter().for_each(|&(index, bytes)| self.check(ExpertId { layer, index }, bytes));
            waves.push(wave.iter().map(|&(index, _)| index).collect());
        };
        store.acquire(layer, experts, kind, record).unwrap();
        let (mut seen, mut asked) = (waves.concat(), experts.to_vec());
        seen.sort_unstable();
        asked.sort_unstable();
        asked.dedup();
        assert_eq!(seen, asked);
        waves
    }

    /// The file of the down matrices.
    pub fn last_shard(&self) -> &Path {
        self.table.layers[0].stacks[2].tensor.location().0
    }

    /// Runs `f` while the last expert of the last layer is cut short.
    pub fn while_truncated<T>(&self, f: impl FnOnce() -> T) -> T {
        let whole = std::fs::read(self.last_shard()).unwrap();
        std::fs::write(self.last_shard(), &whole[..whole.len() - 100]).unwrap();
        let result = f();
        std::fs::write(self.last_shard(), whole).unwrap();
        result
    }
}
