//! Entries for the targets in `.fuzz/`.

use crate::conversations::{Conversations, Disk, History};
use crate::files::Files;
use crate::plan::{Layout, Machine};
use crate::{Auto, Count, Device, Options, Result, Token, backend, devices};
use std::path::Path;
use strata_gpu::Gpu;
use strata_ops::Backend;
pub use strata_ops::kv::PAGE_CELLS;

fn options(path: &Path) -> Options {
    Options::new(path.to_str().expect("the path is Unicode"))
}

fn machine(gpu: Option<Gpu>) -> Machine {
    let gpus = vec![(Device::Cuda, gpu.ok_or("none is described".into()))];
    Machine { cpu: "CPU".into(), cores: 1, available: 16 << 30, room: None, ram_gb: None, gpus }
}

/// Builds the model in a file, and plans it without a GPU and with one.
pub fn plan(path: &Path) -> Result<()> {
    let options = options(path);
    let model = Files::headers(&options)?.model(&options)?;
    let [cpu, gpu] =
        [None, Some(Gpu::assumed(8 << 30))].map(|gpu| Layout::new(&model, &options, &machine(gpu)).map(drop));
    cpu.and(gpu).and(model.check_contents().map_err(Into::into))
}

/// A model on the CPU, which takes up parked conversations and computes nothing.
pub struct Parking {
    /// A state that the model saved.
    pub state: Vec<u8>,
    /// The size of a page of its cache.
    pub page_bytes: usize,
    stateful: bool,
    backend: Box<dyn Backend>,
}

impl Parking {
    /// Loads the model in a file.
    pub fn new(path: &Path) -> Self {
        let mut options = options(path);
        options.max_context = Auto::Is(Count(512));
        let model = Files::open(&options).unwrap().model(&options).unwrap();
        let layout = Layout::new(&model, &options, &machine(None)).unwrap();
        let mut backend = backend::open(&model, &layout, &options, &devices::find(Device::Cpu)).unwrap();
        let page_bytes = layout.plan.kv_bytes_per_token * PAGE_CELLS;
        Self { state: backend.save_state(0).unwrap(), page_bytes, stateful: model.program.is_stateful(), backend }
    }

    /// Starts on a folder with a file of these records, takes each prompt in turn, and parks what is left. It panics
    /// if any of that fails.
    pub fn resume(&mut self, folder: &Path, records: &[Vec<u8>], budget: usize, prompts: &[Vec<Token>]) {
        let (backend, page_bytes) = (&mut *self.backend, self.page_bytes);
        let disk = || Disk::open(folder, ("", 0), 1 << 30, page_bytes).unwrap();
        disk().write_records(records).unwrap();
        let mut conversations = Conversations::new(1, budget, page_bytes, self.stateful, Some(disk()));
        for prompt in prompts {
            let restore = conversations.begin(Some(prompt.clone()));
            let start = conversations.complete(backend, restore).unwrap();
            assert!(start.position < prompt.len());
            let history = History { tokens: prompt[..start.position].into(), prompt: start.position };
            conversations.end(backend, start.slot, Some(history)).unwrap();
        }
        conversations.close(backend).unwrap();
    }
}
