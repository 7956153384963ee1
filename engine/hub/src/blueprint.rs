//! A model that is described but not yet written.

use crate::{Error, Result, progress};
use indicatif::HumanBytes;
use rayon::prelude::*;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use strata_gguf::{Gguf, Metadata, TensorInfo, WeightType, Writer};
use strata_system::MappedFile;

/// Values in the piece of a tensor that one thread makes at a time.
const PIECE_VALUES: usize = 1 << 21;

/// Makes the bytes of some rows of a tensor.
pub(crate) type Fill<'a> = Box<dyn Fn(Range<usize>, &mut [u8]) -> Result<()> + Sync + 'a>;

/// Metadata, and a way to make any rows of each tensor.
pub(crate) struct Blueprint<'a> {
    pub(crate) metadata: Metadata,
    pub(crate) tensors: Vec<(TensorInfo, Fill<'a>)>,
}

impl Blueprint<'_> {
    fn table(&self) -> Vec<TensorInfo> {
        self.tensors.iter().map(|(info, _)| info.clone()).collect()
    }

    /// The header of the file that it would write to `path`.
    pub(crate) fn outline(&self, path: &Path) -> Result<Gguf> {
        Ok(Gguf::outline(path, &self.metadata, &self.table())?)
    }

    /// Writes the file on every core. Its bytes do not depend on their number. It fails if one of the `sources` of its
    /// tensors changes meanwhile, or another file takes its name.
    pub(crate) fn write(&self, path: &Path, sources: &[Arc<MappedFile>]) -> Result<()> {
        let size = self.tensors.iter().map(|(info, _)| info.bytes() as u64).sum();
        let advice = "or use another disk (STRATA_CACHE moves the cache)";
        self.fill(path, size, sources)
            .map_err(|error| error.if_no_room(format!("make room for its {}, {advice}", HumanBytes(size))))
    }

    fn fill(&self, path: &Path, size: u64, sources: &[Arc<MappedFile>]) -> Result<()> {
        let table = self.table();
        let writer = Writer::create(path, &self.metadata, &table)?.never_replacing();
        let name = path.file_name().unwrap_or_default().display();
        let bar = progress::bytes(format!("writing {name}"), size);
        let work = table.iter().enumerate().flat_map(|(index, info)| pieces(info).map(move |rows| (index, rows)));
        // Taken in order, so that a source on disk is read from front to back.
        work.par_bridge().try_for_each_init(Vec::new, |bytes, (index, rows)| -> Result<()> {
            let (info, fill) = &self.tensors[index];
            let row_bytes = info.ty.row_bytes(info.shape[0]);
            bytes.resize(rows.len() * row_bytes, 0);
            fill(rows.clone(), bytes)?;
            writer.write_at(index, rows.start * row_bytes, bytes)?;
            bar.inc(bytes.len() as u64);
            Ok(())
        })?;
        sources.iter().try_for_each(|file| file.check().map_err(Error::io("import", file.path())))?;
        writer.finish()?;
        Ok(())
    }
}

/// The ranges of rows in which a tensor is made.
pub(crate) fn pieces(info: &TensorInfo) -> impl Iterator<Item = Range<usize>> + use<> {
    let (rows, step) = (info.shape[1..].iter().product(), PIECE_VALUES.div_ceil(info.shape[0]));
    (0..rows).step_by(step).map(move |first| first..rows.min(first + step))
}

/// `wanted` if its blocks divide rows of `columns` values, or else a type that is no coarser.
pub(crate) fn fitting_type(wanted: WeightType, columns: usize) -> WeightType {
    use WeightType::*;
    let short_blocks = match wanted {
        Q2_0 | Q2_K | Q3_K | IQ4_XS => IQ4_NL,
        Q4_K => Q5_0,
        Q5_K => Q5_1,
        _ => Q8_0,
    };
    [wanted, short_blocks].into_iter().find(|ty| columns.is_multiple_of(ty.block_len())).unwrap_or(F16)
}

/// Records the type that most weights have, in the numbering of `general.file_type`, which tools show as a label.
pub(crate) fn set_file_type(metadata: &mut Metadata, ty: WeightType) {
    use WeightType::*;
    let number: u32 = match ty {
        F32 | F16 | Q4_0 | Q4_1 => ty.id(),
        Q8_0 => 7,
        Q5_0 => 8,
        Q5_1 => 9,
        Q2_K => 10,
        Q3_K => 12,
        Q4_K => 15,
        Q5_K => 17,
        Q6_K => 18,
        IQ2_XXS => 19,
        IQ2_XS => 20,
        IQ3_XXS => 23,
        IQ1_S => 24,
        IQ4_NL => 25,
        IQ3_S => 26,
        IQ2_S => 28,
        IQ4_XS => 30,
        IQ1_M => 31,
        BF16 => 32,
        MXFP4 => 38,
        NVFP4 => 39,
        TQ1_0 => 36,
        TQ2_0 => 37,
        Q1_0 => 40,
        Q2_0 => 41,
        I32 => unreachable!("I32 is no type of weights"),
    };
    metadata.set("general.file_type", number).set("general.quantization_version", 2u32);
}
