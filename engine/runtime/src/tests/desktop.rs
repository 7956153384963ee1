//! A whole engine on a GPU that behaves as a desktop's does.

use crate::{Auto, DecodeStep, Engine, Error, ExpertCache, Request};
use std::sync::Arc;
use strata_test_device::{Lateness, TestDevice, Traits};

/// With a quarter of the experts in VRAM, and drafts.
fn open(device: &Arc<TestDevice>, step: Auto<DecodeStep>) -> crate::Result<Engine> {
    let mut options = super::options("synth:qwen35moe-small:q8_0");
    (options.max_context, options.decode_step) = (256.into(), step);
    options.expert_cache = ExpertCache::Slots(20).into();
    Engine::open_on(&options, vec![(crate::Device::Cuda, Ok(device.clone()))])
}

/// Each token, with the hash of its logits.
fn answer(engine: &Engine) -> crate::Result<Vec<(u32, Option<u64>)>> {
    let mut request = Request::new([5, 300, 77, 900, 41], 12);
    (request.digests, request.cache_prompt) = (true, false);
    Ok(engine.generate(request)?.tokens.iter().map(|token| (token.id, token.digest)).collect())
}

#[test]
fn an_answer_is_the_same_under_windows_and_after_a_pause() {
    let (linux, windows) = (TestDevice::new(Traits::PLAIN), TestDevice::new(Traits::WINDOWS));
    let engine = open(&linux, DecodeStep::Whole.into()).unwrap();
    let expected = answer(&engine).unwrap();
    assert!(expected.len() == 12 && expected[0].1.is_some() && linux.record().waits > 0);
    linux.delay_host(3, Lateness::Absent);
    assert_eq!(answer(&engine).unwrap(), expected);
    assert_eq!(answer(&open(&windows, Auto::Auto).unwrap()).unwrap(), expected);
    assert_eq!(windows.record().waits, 0);
}

#[test]
fn a_lost_device_stops_the_engine_with_its_reason() {
    let device = TestDevice::new(Traits::PLAIN);
    let engine = open(&device, Auto::Auto).unwrap();
    device.lose(150);
    let error = answer(&engine).unwrap_err();
    assert!(matches!(&error, Error::Stopped(why) if why.contains("lost")), "{error}");
    assert_eq!(engine.health(), Err(error));
}
