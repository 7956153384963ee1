//! Whether a device works at all.

use crate::executor::Executor;
use crate::layout::View;
use crate::lower::activate;
use crate::memory::{Pinned, vram};
use crate::{Address, Device};
use std::sync::Arc;
use strata_ops::{Activation, BatchKind, Error, Result, exact};

/// Builds a kernel, runs it from pinned RAM to VRAM, and compares its results with the CPU's: bit for bit, unless the
/// device is known to round otherwise.
pub fn self_test(device: &Arc<dyn Device>) -> Result<()> {
    const WIDTH: usize = 256;
    let (mut input, out) = (Pinned::new(&**device, 4 * WIDTH)?, vram(&**device, 4 * WIDTH)?);
    let (gate, values) = (input.address(), std::array::from_fn::<_, WIDTH, _>(|index| index as f32 / 16.0 - 8.0));
    input.slice(gate, WIDTH).copy_from_slice(&values);
    let [from, to] = [gate, out.address].map(|address| View { address, width: WIDTH, spans: Address::NULL });
    let mut executor = Executor::new(device)?;
    executor.launch(&activate(Some((Activation::Silu, 1.0)), 1, from, None, to), BatchKind::Decode, 0)?;
    let mut results = [[0; 4]; WIDTH];
    executor.queue.download(results.as_flattened_mut(), out.address)?;
    let has_cpu_bits = device.has_cpu_bits()?;
    if !has_cpu_bits {
        tracing::warn!("{} does not round as the CPU does, so the CPU will compute no experts", device.gpu().name);
    }
    for (value, result) in values.into_iter().zip(results.map(f32::from_le_bytes)) {
        let expected = exact::swiglu(value, 1.0);
        if result != expected && (has_cpu_bits || !(0.9999..1.0001).contains(&(result / expected))) {
            return Err(Error::Device(format!("a test kernel gave {result} for silu({value}), which is {expected}")));
        }
    }
    Ok(())
}
