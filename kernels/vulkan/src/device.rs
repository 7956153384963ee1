//! The device.

use crate::card::{Abilities, Card, Form, cards};
use crate::compiler::compile;
use crate::driver::{Buffer, Context, Dispatch, Pipeline, Place, Queue, instance};
use crate::passes::passes;
use crate::probe::{Arithmetic, probe};
use crate::sources::{CODEBOOKS, Target, text};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};
use strata_gpu::kernel::Launch;
use strata_gpu::{Allocation, Device, Gpu, Handle, KernelCache, Queue as _};
use strata_ops::{Error, Result};
use xxhash_rust::xxh3::xxh3_128;

/// What the device has once it is first used.
struct Opened {
    context: Arc<Context>,
    arithmetic: Arithmetic,
    codebooks: Buffer,
    /// By the hash of their text, since launches that CUDA builds apart may be the same here.
    pipelines: Mutex<HashMap<u128, Arc<Pipeline>>>,
}

struct Vulkan {
    gpu: Gpu,
    card: Card,
    abilities: Abilities,
    cache: KernelCache,
    opened: OnceLock<std::result::Result<Arc<Opened>, String>>,
}

/// A pipeline for each pass of a launch.
struct Function {
    pipelines: Vec<Arc<Pipeline>>,
    opened: Arc<Opened>,
}

/// The GPU of this index among [`cards`], or why it cannot be used. It takes nothing on the GPU yet. Without a `form`,
/// its kernels take that of `STRATA_VULKAN_FORM`, or else the best that it has.
pub fn open(index: usize, form: Option<Form>, cache: KernelCache) -> std::result::Result<Arc<dyn Device>, String> {
    let (instance, all) = (instance()?, cards()?);
    let card = all
        .get(index)
        .ok_or_else(|| format!("there is no vulkan:{index}: the Vulkan drivers list {} GPUs", all.len()))?;
    let named = |text: String| {
        text.trim().parse().map_err(|_| format!("STRATA_VULKAN_FORM={text} is none of plain, dots and matrices"))
    };
    let form = form.map(Ok).or_else(|| std::env::var("STRATA_VULKAN_FORM").ok().map(named)).transpose()?;
    let (mut abilities, mut largest_allocation) = (card.abilities(instance, form)?, usize::MAX);
    if std::env::var_os("STRATA_VULKAN_LEAST").is_some() {
        (abilities.shared_bytes, abilities.push_bytes, abilities.most_blocks) = (32 << 10, 128, [u16::MAX.into(); 2]);
        largest_allocation = 2 << 30;
    }
    let mut gpu = card.gpu(instance, &abilities);
    gpu.largest_allocation = gpu.largest_allocation.min(largest_allocation);
    Ok(Arc::new(Vulkan { gpu, card: card.clone(), abilities, cache, opened: OnceLock::new() }))
}

fn dispatches(function: &Handle, launch: &Launch, each: &mut dyn FnMut(Dispatch) -> Result<()>) -> Result<()> {
    let (Function { pipelines, opened }, mut arguments) = (function.get(), launch.args.bytes());
    let passes = passes(launch, &opened.context.abilities)?;
    if passes.iter().any(|pass| pass.looks_up()) {
        arguments.extend(opened.codebooks.address().0.to_le_bytes());
    }
    for (index, (pass, pipeline)) in passes.iter().zip(pipelines).enumerate() {
        each(Dispatch {
            pipeline,
            arguments: &arguments,
            grid: pass.grid,
            beside: index > 0 && !pass.reports,
            reports: pass.reports,
        })?;
    }
    Ok(())
}

impl Vulkan {
    fn opened(&self) -> Result<&Arc<Opened>> {
        let open = || -> Result<_> {
            let context = Context::new(&self.card, self.abilities.clone())?;
            let (queue, codebooks) =
                (Queue::new(&context, dispatches)?, Buffer::vram(&context, CODEBOOKS.bytes.len())?);
            queue.upload(codebooks.address(), &CODEBOOKS.bytes)?;
            let arithmetic = probe(&context, &queue, self.cache)?;
            Ok(Arc::new(Opened { context, arithmetic, codebooks, pipelines: Mutex::default() }))
        };
        let opened = self.opened.get_or_init(|| open().map_err(|error| format!("opening {}: {error}", self.card.name)));
        opened.as_ref().map_err(|why| Error::Device(why.clone()))
    }

    fn buffer(&self, bytes: usize, make: impl FnOnce(&Arc<Context>, usize) -> Result<Buffer>) -> Result<Buffer> {
        match self.gpu.largest_allocation {
            most if bytes > most => {
                Err(Error::OutOfMemory(format!("the driver gives at most {} MiB at once", most >> 20)))
            }
            _ => make(&self.opened()?.context, bytes),
        }
    }
}

impl Device for Vulkan {
    fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    fn has_cpu_bits(&self) -> Result<bool> {
        Ok(self.opened()?.arithmetic == Arithmetic::Exact)
    }

    fn allocate(&self, bytes: usize) -> Result<Allocation> {
        self.buffer(bytes, Buffer::vram).map(Allocation::from)
    }

    fn allocate_host(&self, bytes: usize) -> Result<(Allocation, *mut u8)> {
        let buffer = self.buffer(bytes, Buffer::host)?;
        let pointer = buffer.pointer();
        Ok((buffer.into(), pointer))
    }

    unsafe fn pin(&self, start: *mut u8, bytes: usize) -> Result<Allocation> {
        // SAFETY: the caller keeps the range mapped.
        self.buffer(bytes, |context, bytes| unsafe { Buffer::with_place(context, bytes, Place::Imported(start)) })
            .map(Allocation::from)
    }

    fn load(&self, launch: &Launch) -> Result<Handle> {
        let opened = self.opened()?;
        let target = Target { abilities: &self.abilities, fused: opened.arithmetic != Arithmetic::Unfused };
        let known = || opened.pipelines.lock().expect("nothing panics with the lock");
        let pipeline = |pass| {
            let text = text(&pass, launch, target);
            let hash = xxh3_128(text.as_bytes());
            if let Some(pipeline) = known().get(&hash) {
                return Ok(pipeline.clone());
            }
            let pipeline = Pipeline::new(&opened.context, &compile(pass.source, &text, self.cache)?)?;
            Ok(known().entry(hash).or_insert(pipeline.into()).clone())
        };
        let pipelines = passes(launch, &self.abilities)?.into_iter().map(pipeline).collect::<Result<_>>()?;
        Ok(Handle::new(Function { pipelines, opened: opened.clone() }))
    }

    fn queue(&self) -> Result<Box<dyn strata_gpu::Queue>> {
        Ok(Box::new(Queue::new(&self.opened()?.context, dispatches)?))
    }
}
