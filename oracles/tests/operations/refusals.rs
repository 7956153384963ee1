//! A call that a backend cannot honour is an error, after which its sequences go on as before.

use crate::invariance::Rig;
use crate::pass::Pass;
use crate::programs::{self, NAN_TOKEN};
use crate::target::Target;
use crate::{Outcome, Suite, ensure};
use strata_ops::Segment;
use strata_ops::kv::{KvFormat, PAGE_CELLS};
use strata_oracles::identical;

pub fn add(suite: &mut Suite) {
    suite.add("refusals", refusals);
    suite.add("refusals::no_feed", no_feed);
}

fn no_feed(target: Target) -> Outcome {
    let rig = Rig::new(target, programs::streams, KvFormat::F16);
    let (mut backend, passes) = (rig.open(|_| ())?, [Pass::decode(&[(0, 0, 5)]), Pass::decode(&[(0, 5, 2)])]);
    let expected = rig.model.run(&mut *backend, &passes)?;
    let mut rows = rig.model.run(&mut *backend, &passes[..1])?;
    ensure(backend.run(rig.model.stage, &passes[1].batch()).is_err(), || {
        "a batch with no feed was not refused".into()
    })?;
    rows.extend(rig.model.run(&mut *backend, &passes[1..])?);
    Ok(identical(&rows, &expected, rig.model.width())?)
}

fn refusals(target: Target) -> Outcome {
    let rig = Rig::new(target, programs::hybrid, KvFormat::F16);
    let (start, next) = ([Pass::decode(&[(0, 0, 5)])], [Pass::decode(&[(0, 5, 2)])]);
    let mut backend = rig.open(|setup| (setup.limits.context, setup.limits.kv_pages) = (2 * PAGE_CELLS, 2))?;
    rig.model.run(&mut *backend, &start)?;
    let expected = rig.model.run(&mut *backend, &next)?;
    rig.model.run(&mut *backend, &start)?;

    let state = backend.save_state(0)?;
    let calls = [
        ("a head beyond the batch", backend.head(3..6).is_err()),
        ("logits beyond the batch", backend.logits(5).is_err()),
        ("a state that is cut short", backend.load_state(0, 5, &state[..state.len() - 1]).is_err()),
        ("a state from another position", backend.load_state(0, 6, &state).is_err()),
        ("part of a page", backend.load_pages(0, 0, &[0; 100]).is_err()),
    ];
    for (call, refused) in calls {
        ensure(refused, || format!("{call} was not refused"))?;
    }
    let wrapping = Segment { position: usize::MAX, ..next[0].segments[0] };
    let batches = [
        ("a slot beyond the last", Pass::decode(&[(rig.setup.limits.sequences, 0, 1)])),
        ("a window of nine", Pass::decode(&[(0, 5, 9)])),
        ("a prompt beyond the context", Pass::prompt(0, 5, 2 * PAGE_CELLS)),
        ("a position that would wrap around", Pass { segments: vec![wrapping], ..next[0].clone() }),
        ("a token beyond the table", Pass { tokens: vec![1, NAN_TOKEN + 1], ..next[0].clone() }),
        ("a gap in the second of two sequences", Pass::decode(&[(0, 5, 2), (1, 3, 1)])),
        ("more pages than there are", Pass::decode(&[(0, 5, 2), (1, 0, 1), (2, 0, 1)])),
    ];
    for (batch, pass) in batches {
        ensure(backend.run(rig.model.stage, &pass.batch()).is_err(), || format!("{batch} was not refused"))?;
    }
    Ok(identical(&rig.model.run(&mut *backend, &next)?, &expected, rig.model.width())?)
}
