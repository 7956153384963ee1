//! The GPU backend on a device that behaves as a desktop's does.

use crate::attend;
use crate::invariance::Rig;
use crate::pass::Pass;
use crate::sketch::Sketch;
use crate::target::{Setup, Target};
use crate::{Outcome, Suite, at, ensure, programs};
use std::sync::Arc;
use std::time::Duration;
use strata_gguf::WeightType;
use strata_gpu::StepForm;
use strata_ops::kv::KvFormat;
use strata_ops::{Backend, CacheSpec, Error};
use strata_oracles::identical;
use strata_test_device::{Lateness, TestDevice, Traits};

pub fn add(suite: &mut Suite) {
    type Test = fn(&Desk) -> Outcome;
    let tests: [(&str, Test); 7] = [
        ("deferred_launches", deferred_launches),
        ("blocking_launches", blocking_launches),
        ("late_host::absent", |desk| late_host(desk, Lateness::Absent)),
        ("late_host::just", |desk| late_host(desk, Lateness::Just)),
        ("little_pinned_ram", little_pinned_ram),
        ("failed_allocation", failed_allocation),
        ("lost_device", lost_device),
    ];
    for (name, test) in tests {
        suite.add(format!("desktop::{name}"), move |target| test(&Desk::new(target)?));
    }
    let wide = attend::Shape { heads: 16, cache: CacheSpec::full(1, 512), ..attend::WIDE };
    for (name, shape) in [("dense", attend::Shape { cache: CacheSpec::full(1, 256), ..attend::REAL }), ("wide", wide)] {
        suite.add(format!("desktop::watchdog::{name}"), move |_| watchdog(shape));
    }
}

/// A model with few of its experts in VRAM, a conversation with drafts, and the rows that it must give.
struct Desk {
    rig: Rig,
    passes: Vec<Pass>,
    expected: Vec<f32>,
}

impl Desk {
    fn new(target: Target) -> Outcome<Self> {
        let mut rig = Rig::new(target, programs::hybrid, KvFormat::F16);
        let passes = vec![
            Pass::prompt(0, 0, 3),
            Pass::decode(&[(0, 3, 4)]).drafted().wrong_from(2),
            Pass::decode(&[(1, 0, 1), (0, 5, 2)]).drafted(),
            Pass::decode(&[(0, 7, 1)]),
            Pass::prompt(0, 8, 2),
        ];
        let expected = rig.model.run(&mut *rig.open(|_| ())?, &passes)?;
        rig.setup.vram_slots = Some(3);
        Ok(Self { rig, passes, expected })
    }

    fn open(&self, device: &Arc<TestDevice>, step_form: Option<StepForm>) -> strata_ops::Result<Box<dyn Backend>> {
        Setup { step_form, ..self.rig.setup.clone() }.open_on(device.clone(), &self.rig.model.program)
    }

    fn check(&self, backend: &mut dyn Backend) -> Outcome {
        Ok(identical(&self.rig.model.run(backend, &self.passes)?, &self.expected, programs::WIDTH)?)
    }
}

fn deferred_launches(desk: &Desk) -> Outcome {
    let windows = TestDevice::new(Traits::WINDOWS);
    desk.check(&mut *desk.open(&windows, None)?)?;
    ensure(matches!(desk.open(&windows, Some(StepForm::Whole)), Err(Error::Refused(_))), || {
        "a kernel may wait".into()
    })?;
    let patient = TestDevice::new(Traits { may_wait: true, ..Traits::WINDOWS });
    desk.check(&mut *desk.open(&patient, Some(StepForm::Whole))?)?;
    ensure(patient.record().waits > 0, || "no step was whole".into())
}

/// The host cannot answer a step that it is still launching, as under a debugger.
fn blocking_launches(desk: &Desk) -> Outcome {
    let mut backend = desk.open(&TestDevice::new(Traits { blocks_launches: true, ..Traits::PLAIN }), None)?;
    desk.check(&mut *backend)?;
    let repeated = backend.counters().repeated_steps;
    ensure(repeated == 1, || format!("{repeated} steps were repeated"))
}

/// The host is late for each of a conversation's waits in turn. The next conversation is right too.
fn late_host(desk: &Desk, lateness: Lateness) -> Outcome {
    let prompt = TestDevice::new(Traits::PLAIN);
    desk.check(&mut *desk.open(&prompt, None)?)?;
    ensure(prompt.record().waits >= 6, || format!("{:?}", prompt.record()))?;
    for wait in 0..prompt.record().waits {
        let device = TestDevice::new(Traits::PLAIN);
        device.delay_host(wait, lateness);
        let mut backend = desk.open(&device, None)?;
        at(wait, desk.check(&mut *backend))?;
        ensure(backend.counters().repeated_steps == 1, || format!("wait {wait}: no step was repeated"))?;
        at(wait, desk.check(&mut *backend))?;
    }
    Ok(())
}

fn little_pinned_ram(desk: &Desk) -> Outcome {
    let ample = TestDevice::new(Traits::WINDOWS);
    let _backend = desk.open(&ample, None)?;
    let pinned_limit = ample.record().pinned_bytes - 1;
    for traits in [Traits::WINDOWS, Traits::PLAIN] {
        let device = TestDevice::new(Traits { pinned_limit, ..traits });
        desk.check(&mut *desk.open(&device, None)?)?;
    }
    let error = desk.open(&TestDevice::new(Traits { pinned_limit: 0, ..Traits::WINDOWS }), None).err();
    ensure(matches!(error, Some(Error::OutOfMemory(_))), || format!("with nothing pinned: {error:?}"))
}

/// Each allocation fails in turn. The backend does without it, or says so and leaves nothing behind.
fn failed_allocation(desk: &Desk) -> Outcome {
    let sound = TestDevice::new(Traits::PLAIN);
    let (_backend, mut refusals) = (desk.open(&sound, None)?, 0);
    for allocation in 0..sound.record().allocations + 2 {
        let device = TestDevice::new(Traits::PLAIN);
        device.fail_allocation(allocation);
        match desk.open(&device, None) {
            Ok(mut backend) => at(allocation, desk.check(&mut *backend))?,
            Err(Error::OutOfMemory(_)) => refusals += 1,
            Err(error) => return at(allocation, Err(error)),
        }
        ensure(device.record().allocations == 0, || format!("allocation {allocation}: {:?}", device.record()))?;
    }
    ensure(refusals >= 3, || format!("only {refusals} allocations were needed"))
}

/// Wherever the device is lost, the host stops waiting for it and gives the reason.
fn lost_device(desk: &Desk) -> Outcome {
    for form in [StepForm::Whole, StepForm::Cut] {
        let sound = TestDevice::new(Traits::PLAIN);
        desk.check(&mut *desk.open(&sound, Some(form))?)?;
        for kernel in (0..sound.record().kernels * 3 / 4).step_by(11) {
            let device = TestDevice::new(Traits::PLAIN);
            let mut backend = desk.open(&device, Some(form))?;
            device.lose(kernel);
            let error = desk.check(&mut *backend).err();
            let said = error.as_ref().and_then(|error| error.message());
            ensure(said.is_some_and(|said| said.contains("pulled out")), || {
                format!("{form:?}, kernel {kernel}: {said:?}")
            })?;
        }
    }
    Ok(())
}

/// A prompt of 256K tokens, in chunks whose attention takes seconds.
fn watchdog(shape: attend::Shape) -> Outcome {
    const CONTEXT: usize = 1 << 18;
    let mut sketch = Sketch::new();
    let input = sketch.stream(programs::WIDTH, 1.0);
    sketch.source = Some((sketch.normed(input, 1), WeightType::Q8_0));
    shape.push(&mut sketch, None);
    let (model, mut setup) = (sketch.finish(&[input], None), Setup::with_context(KvFormat::Q4_0, CONTEXT));
    (setup.limits.sequences, setup.limits.chunk, setup.limits.span) = (1, 4096, 8192);
    let device = TestDevice::new(Traits { computes: false, ..Traits::WINDOWS });
    let mut backend = setup.open_on(device.clone(), &model.program)?;
    for position in (0..CONTEXT).step_by(setup.limits.span) {
        backend.run(model.stage, &Pass::prompt(0, position, setup.limits.span).batch())?;
    }
    backend.finish()?;
    let record = device.record();
    let is_short = (Duration::from_millis(50)..Duration::from_millis(500)).contains(&record.longest_kernel);
    ensure(is_short && record.longest_submission < Duration::from_secs(1), || format!("{record:?}"))
}
