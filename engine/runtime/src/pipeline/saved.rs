//! A sequence's state and pages in the form that one backend would give them, so that they fit any cut.
//!
//! Both are made of parts, in each of which the stages' shares follow each other. A state has a header, and then the
//! recurrent states, the rings and the windows. A page has the indexes, and then the other caches.

use super::Stage;
use crate::plan::{StageLayout, Target};
use std::ops::Range;
use strata_ops::kv::PageLayout;
use strata_ops::{Error, Limits, Program, Result};
use strata_system::zeroed_bytes;

/// The sizes of a stage's shares.
pub(super) struct Parts {
    on_gpu: bool,
    header: usize,
    state: [usize; 3],
    /// Zeros, if it keeps nothing in pages.
    page: [usize; 2],
}

impl Parts {
    pub(super) fn new(layout: &StageLayout, limits: &Limits) -> Self {
        let (program, on_gpu) = (&layout.slice.program, matches!(layout.target, Target::Gpu { .. }));
        let saved_bytes = if on_gpu { strata_gpu::saved_state_bytes } else { strata_cpu::saved_state_bytes };
        let alone = [
            Program { states: program.states.clone(), ..Program::default() },
            Program { rings: program.rings.clone(), ..Program::default() },
            Program { caches: program.caches.clone(), ..Program::default() },
        ];
        let (header, page) = (saved_bytes(&Program::default(), limits), PageLayout::new(program, limits.kv));
        let bytes = if page.offsets.iter().any(Option::is_some) { page.bytes } else { 0 };
        let state = alone.map(|part| saved_bytes(&part, limits) - header);
        Self { on_gpu, header, state, page: [page.index_bytes, bytes - page.index_bytes] }
    }
}

/// For each stage, where its shares lie in the whole from `start` on; and where that ends.
fn places<const N: usize>(sizes: Vec<[usize; N]>, start: usize) -> (Vec<[Range<usize>; N]>, usize) {
    let (mut places, mut end) = (vec![std::array::from_fn(|_| 0..0); sizes.len()], start);
    for part in 0..N {
        for (places, sizes) in places.iter_mut().zip(&sizes) {
            places[part] = end..end + sizes[part];
            end += sizes[part];
        }
    }
    (places, end)
}

fn len(places: &[Range<usize>]) -> usize {
    places.iter().map(Range::len).sum()
}

fn gather(whole: &[u8], places: &[Range<usize>], mut own: &mut [u8]) {
    for place in places {
        own.split_off_mut(..place.len()).expect("the shares fill it").copy_from_slice(&whole[place.clone()]);
    }
}

fn scatter(mut own: &[u8], places: &[Range<usize>], whole: &mut [u8]) {
    for place in places {
        whole[place.clone()].copy_from_slice(own.split_off(..place.len()).expect("the shares fill it"));
    }
}

/// The places of each stage's header and shares, and the size of a state. Stages of one kind share a header.
fn state_places<'a>(stages: impl Iterator<Item = &'a Stage> + Clone) -> (Vec<Vec<Range<usize>>>, usize) {
    let header = |on_gpu| stages.clone().find(|stage| stage.parts.on_gpu == on_gpu).map_or(0, |it| it.parts.header);
    let headers = [0..header(false), header(false)..header(false) + header(true)];
    let (shares, end) = places(stages.clone().map(|stage| stage.parts.state).collect(), headers[1].end);
    let all = |(stage, shares): (&Stage, [_; 3])| [&headers[usize::from(stage.parts.on_gpu)..][..1], &shares].concat();
    (stages.zip(shares).map(all).collect(), end)
}

pub(super) fn save_state<'a>(stages: impl Iterator<Item = &'a Stage> + Clone, slot: usize) -> Result<Vec<u8>> {
    let (places, bytes) = state_places(stages.clone());
    let (mut whole, mut stages) = (zeroed_bytes(bytes), stages.zip(places).collect::<Vec<_>>());
    // A header says how far the recurrent states have come, so it must be that of a stage with some.
    stages.sort_by_key(|(stage, _)| stage.parts.state[0] > 0);
    for (stage, places) in stages {
        scatter(&stage.with(|backend| backend.save_state(slot))?, &places, &mut whole);
    }
    Ok(whole)
}

pub(super) fn load_state<'a>(
    stages: impl Iterator<Item = &'a Stage> + Clone,
    slot: usize,
    position: usize,
    saved: &[u8],
) -> Result<()> {
    let (places, bytes) = state_places(stages.clone());
    if saved.len() != bytes {
        return Err(Error::Refused(format!("a saved state of {} bytes is not this model's", saved.len())));
    }
    stages.zip(places).try_for_each(|(stage, places)| {
        let mut own = zeroed_bytes(len(&places));
        gather(saved, &places, &mut own);
        stage.with(|backend| backend.load_state(slot, position, &own))
    })
}

/// Calls `work` with each stage that has pages, the places of its shares in a page of the whole and that page's size,
/// and room for as many pages of its own as `bytes` are of those.
fn for_pages<'a>(
    stages: impl Iterator<Item = &'a Stage> + Clone,
    bytes: usize,
    mut work: impl FnMut(&Stage, &[Range<usize>], usize, &mut [u8]) -> Result<()>,
) -> Result<()> {
    let (places, page) = places(stages.clone().map(|stage| stage.parts.page).collect(), 0);
    if page > 0 && !bytes.is_multiple_of(page) {
        return Err(Error::Refused(format!("{bytes} bytes are not whole pages of {page}")));
    }
    let mut paged = stages.zip(places).filter(|(_, places)| len(places) > 0);
    paged.try_for_each(|(stage, places)| work(stage, &places, page, &mut zeroed_bytes(bytes / page * len(&places))))
}

/// The pages that are rearranged at once.
const PAGES_AT_ONCE: usize = 16;

/// Cuts some bytes of whole pages into short runs, each with how many pages come before it.
fn runs<'a>(stages: impl Iterator<Item = &'a Stage>, bytes: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    let run = PAGES_AT_ONCE * stages.flat_map(|stage| stage.parts.page).sum::<usize>();
    let starts = (0..if run > 0 { bytes } else { 0 }).step_by(run.max(1));
    (0..).step_by(PAGES_AT_ONCE).zip(starts.map(move |start| start..bytes.min(start + run)))
}

pub(super) fn save_pages<'a>(
    stages: impl Iterator<Item = &'a Stage> + Clone,
    slot: usize,
    first: usize,
    out: &mut [u8],
) -> Result<()> {
    runs(stages.clone(), out.len()).try_for_each(|(earlier, run)| {
        for_pages(stages.clone(), run.len(), |stage, places, page, own| {
            stage.with(|backend| backend.save_pages(slot, first + earlier, own))?;
            let pages = own.chunks(len(places)).zip(out[run.clone()].chunks_mut(page));
            pages.for_each(|(own, whole)| scatter(own, places, whole));
            Ok(())
        })
    })
}

pub(super) fn load_pages<'a>(
    stages: impl Iterator<Item = &'a Stage> + Clone,
    slot: usize,
    first: usize,
    pages: &[u8],
) -> Result<()> {
    runs(stages.clone(), pages.len()).try_for_each(|(earlier, run)| {
        for_pages(stages.clone(), run.len(), |stage, places, page, own| {
            let pages = own.chunks_mut(len(places)).zip(pages[run.clone()].chunks(page));
            pages.for_each(|(own, whole)| gather(whole, places, own));
            stage.with(|backend| backend.load_pages(slot, first + earlier, own))
        })
    })
}
