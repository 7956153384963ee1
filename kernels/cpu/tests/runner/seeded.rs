//! Seeded weights.

use strata_gguf::{Gguf, Metadata, Tensor, TensorInfo, WeightType, Writer, random_blocks};
use strata_ops::experts::ExpertLayer;
use strata_ops::{Stack, tile};

/// A tensor whose file is gone, but stays mapped.
pub fn tensor(name: &str, shape: &[usize], ty: WeightType, deviation: f32) -> Tensor {
    let (folder, info) = (tempfile::tempdir().unwrap(), TensorInfo::new(name, shape, ty));
    let mut bytes = vec![0; info.bytes()];
    random_blocks(ty, name.bytes().map(u64::from).sum(), deviation, &mut bytes);
    let mut writer = Writer::create(folder.path().join("tensor.gguf"), &Metadata::new(), &[info]).unwrap();
    writer.write(&bytes).unwrap();
    Gguf::open(writer.finish().unwrap()).unwrap().tensors()[0].clone()
}

/// A layer of one expert, and the bytes of its slot.
pub fn expert([gate, up, down]: [WeightType; 3], width: usize, hidden: usize) -> (ExpertLayer, Vec<u8>) {
    let stack = |name, ty, columns, rows| Stack::from(tensor(name, &[columns, rows, 1], ty, 0.03));
    let layer = ExpertLayer::new([
        stack("gate", gate, width, hidden),
        stack("up", up, width, hidden),
        stack("down", down, hidden, width),
    ]);
    let mut slot = vec![0; layer.bytes];
    for (Stack { tensor, .. }, &start) in layer.stacks.iter().zip(&layer.offsets) {
        tile::pack(tensor.ty, tensor.columns(), tensor.data(), &mut slot[start..][..tensor.bytes()]);
    }
    (layer, slot)
}
