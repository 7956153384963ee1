//! A device that fails, which the CPU never does.

use crate::{Device, Engine, Error, Options, Request};
use std::ops::Range;
use strata_ops::{Backend, Batch, Buffer, Choice, ExpertCounters, OpTime, Result, Roundings, StageId, Tap};

/// Fails every batch. Its next `failures` waits fail too, and with more than one so does every other call.
struct Faulty {
    failures: usize,
}

fn fault<T>() -> Result<T> {
    Err(strata_ops::Error::Device("the card fell off the bus".into()))
}

impl Backend for Faulty {
    fn finish(&mut self) -> Result<()> {
        let Some(left) = self.failures.checked_sub(1) else { return Ok(()) };
        self.failures = left;
        fault()
    }
    fn release(&mut self, _: usize, _: usize) -> Result<()> {
        if self.failures > 1 { fault() } else { Ok(()) }
    }
    fn counters(&mut self) -> ExpertCounters {
        ExpertCounters::default()
    }
    fn run(&mut self, _: StageId, _: &Batch) -> Result<()> {
        fault()
    }
    fn trace(&mut self, _: StageId, _: &Batch, _: Tap) -> Result<()> {
        fault()
    }
    fn roundings(&self) -> Roundings {
        Roundings::default()
    }
    fn head(&mut self, _: Range<usize>) -> Result<Vec<Choice>> {
        fault()
    }
    fn logits(&mut self, _: usize) -> Result<Vec<f32>> {
        fault()
    }
    fn read(&mut self, _: Buffer) -> Result<Vec<f32>> {
        fault()
    }
    fn save_state(&mut self, _: usize) -> Result<Vec<u8>> {
        fault()
    }
    fn load_state(&mut self, _: usize, _: usize, _: &[u8]) -> Result<()> {
        fault()
    }
    fn save_pages(&mut self, _: usize, _: usize, _: &mut [u8]) -> Result<()> {
        fault()
    }
    fn load_pages(&mut self, _: usize, _: usize, _: &[u8]) -> Result<()> {
        fault()
    }
    fn save_expert_profile(&mut self) -> Result<()> {
        fault()
    }
    fn profile(&mut self, _: bool) -> Result<Vec<OpTime>> {
        fault()
    }
    fn measure_bandwidth(&mut self) -> Result<f64> {
        fault()
    }
}

fn options() -> Options {
    let mut options = super::options("synth:llama-small:q8_0");
    options.device = Device::Cpu;
    options
}

fn break_device(engine: &Engine, failures: usize) {
    let swapped =
        engine.call(move |scheduler| Ok(std::mem::replace(&mut scheduler.backend, Box::new(Faulty { failures }))));
    swapped.unwrap().recv().unwrap().unwrap();
}

#[test]
fn the_engine_stops_only_for_a_device_that_keeps_failing() {
    let engine = Engine::open(&options()).unwrap();
    let ask_with = |failures| {
        break_device(&engine, failures);
        engine.generate(Request::new([1, 2], 1)).unwrap_err()
    };
    for failures in [0, 1] {
        assert!(matches!(ask_with(failures), Error::Failed(_)) && engine.health().is_ok());
    }
    let stopped = Error::Stopped("the card fell off the bus".into());
    assert_eq!(ask_with(usize::MAX), stopped);
    assert_eq!(engine.health(), Err(stopped.clone()));
    assert_eq!(engine.generate(Request::new([1], 1)), Err(stopped));
}

#[test]
fn a_conversation_in_ram_outlives_the_device() {
    let (folder, mut options) = (tempfile::tempdir().unwrap(), options());
    options.park_dir = Some(folder.path().into());
    let ask = |engine: &Engine, token| engine.generate(Request::new([token; 70], 1));
    let engine = Engine::open(&options).unwrap();
    assert!(ask(&engine, 1).is_ok() && ask(&engine, 2).is_ok());
    break_device(&engine, usize::MAX);
    assert!(matches!(ask(&engine, 1), Err(Error::Stopped(_))));
    drop(engine);
    assert_eq!(ask(&Engine::open(&options).unwrap(), 1).unwrap().summary.cached_tokens, 69);
}
