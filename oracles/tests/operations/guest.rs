//! A program that another's backend hosts, in the experts' VRAM.

use crate::invariance::Rig;
use crate::model::Model;
use crate::pass::Pass;
use crate::sketch::Sketch;
use crate::target::{Setup, Target};
use crate::{Outcome, Suite, ensure, programs};
use strata_gguf::WeightType;
use strata_gpu::Gpu;
use strata_ops::experts::ExpertTable;
use strata_ops::kv::KvFormat;
use strata_ops::{Backend, Lifetime, Limits};
use strata_oracles::identical;
use strata_test_device::{TestDevice, Traits};

pub fn add(suite: &mut Suite) {
    suite.add("guest", |target| Visit::new(target)?.check(|rig| rig.open(|_| ())));
    suite.add("desktop::guest_with_little_pinned_ram", with_little_pinned_ram);
}

struct Visit {
    host: Rig,
    guest: Model,
    limits: Limits,
}

impl Visit {
    /// The guest's workspace is so large that it takes all idle VRAM, and that of some experts.
    fn new(target: Target) -> Outcome<Self> {
        let (mut host, mut sketch) = (Rig::new(target, programs::hybrid, KvFormat::F16), Sketch::new());
        let input = sketch.input(sketch.weights.lattice(256));
        let out = sketch.project(input, WeightType::Q8_0, 256, Lifetime::Stream);
        let (guest, program) = (sketch.finish(&[out], None), &host.model.program);
        let (table, own) =
            (ExpertTable::new(program), strata_gpu::footprint(program, &host.setup.limits, &Gpu::assumed(0)));
        let wanted = own.workspace + own.staging + table.bytes_of(table.total() / 2);
        let sized = |span| Limits { sequences: 1, chunk: 64, span, decode_rows: 0, ..Setup::default().limits };
        let bytes = |limits: &Limits| strata_gpu::guest_bytes(&guest.program, limits);
        let limits = (64..).step_by(256).map(sized).find(|limits| bytes(limits) > wanted).ok_or("none is so large")?;
        (host.setup.guest_bytes, host.setup.kv_whole) = (bytes(&limits), true);
        Ok(Self { host, guest, limits })
    }

    /// Both give the bits that they have alone, when they take turns.
    fn check(&self, open: impl Fn(&Rig) -> Outcome<Box<dyn Backend>>) -> Outcome {
        let Self { host, guest, limits } = self;
        let (passes, visit) =
            ([Pass::prompt(0, 0, 5), Pass::decode(&[(0, 5, 1)]), Pass::prompt(0, 6, 2)], [Pass::prompt(0, 0, 9)]);
        let alone = guest.run(&mut *host.target.open(&guest.program, &Setup::default())?, &visit)?;
        let (mut backend, mut rows) = (open(host)?, Vec::new());
        for pass in passes.chunks(1) {
            let (slots, mut hosted) = (backend.counters().vram_slots, Ok(Vec::new()));
            backend.host(0, &guest.program, limits, &mut |backend| {
                hosted = guest.run(backend, &visit);
                Ok(())
            })?;
            identical(&hosted?, &alone, guest.width())?;
            let lent = backend.counters().vram_slots;
            rows.extend(host.model.run(&mut *backend, pass)?);
            let back = backend.counters().vram_slots;
            ensure(slots == 0 || (lent < slots && lent < back), || format!("{slots} slots, then {lent} and {back}"))?;
        }
        Ok(identical(&rows, &host.model.run(&mut *host.open(|_| ())?, &passes)?, programs::WIDTH)?)
    }
}

/// The experts have pinned all that the driver allows, and give some of it up.
fn with_little_pinned_ram(target: Target) -> Outcome {
    let (visit, ample) = (Visit::new(target)?, TestDevice::new(Traits::WINDOWS));
    let _backend = visit.host.setup.open_on(ample.clone(), &visit.host.model.program)?;
    let device = TestDevice::new(Traits { pinned_limit: ample.record().pinned_bytes, ..Traits::WINDOWS });
    visit.check(|host| Ok(host.setup.open_on(device.clone(), &host.model.program)?))
}
