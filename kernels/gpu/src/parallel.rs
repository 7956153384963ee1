//! Work on several threads, while a model loads.

use std::sync::atomic::{AtomicUsize, Ordering};
use strata_ops::Result;

/// Applies `work` to each item on several threads, each with a state of its own, and keeps the results' order.
pub fn in_parallel<T: Sync, S, R: Send>(
    items: &[T],
    threads: usize,
    start: impl Fn() -> Result<S> + Sync,
    work: impl Fn(&mut S, &T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let next = AtomicUsize::new(0);
    let worker = || {
        let mut state = start()?;
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|&i| i < items.len());
        let done: Result<Vec<_>> = indices.map(|index| Ok((index, work(&mut state, &items[index])?))).collect();
        done.inspect_err(|_| next.store(items.len(), Ordering::Relaxed))
    };
    let mut results = Vec::with_capacity(items.len());
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads.max(1).min(items.len())).map(|_| scope.spawn(worker)).collect();
        let mut done = workers.into_iter().map(|worker| worker.join().expect("a worker does not panic"));
        done.try_for_each(|part| part.map(|part| results.extend(part)))
    })?;
    results.sort_by_key(|&(index, _)| index);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}
