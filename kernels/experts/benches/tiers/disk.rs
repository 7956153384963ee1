//! The rate of loading, and that of misses beside the disk's own.

use crate::{Result, write_model};
use std::path::Path;
use std::process::Command;
use std::time::Instant;
use strata_experts::{Store, StoreOptions};
use strata_gguf::Rng;
use strata_ops::BatchKind::{self, Decode, Prompt};
use strata_ops::experts::ExpertTable;

const LAYERS: usize = 2;
const PER_LAYER: usize = 256;

/// Rounds over all measurements, so that drift falls on them alike.
const ROUNDS: usize = 5;

fn load(table: &ExpertTable) -> Result<f64> {
    let (threads, start) = (std::thread::available_parallelism()?.get(), Instant::now());
    let _store = Store::open(table, &StoreOptions { ram_slots: table.total(), threads, ..Default::default() })?;
    Ok(table.bytes_of(table.total()) as f64 / start.elapsed().as_secs_f64())
}

fn dd(path: &Path, block: &str) -> Result<f64> {
    let arguments = [&format!("if={}", path.display()), "of=/dev/null", &format!("bs={block}"), "iflag=direct"];
    let start = Instant::now();
    let output = Command::new("dd").args(arguments).output()?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into());
    }
    Ok(path.metadata()?.len() as f64 / start.elapsed().as_secs_f64())
}

/// Bytes a second of the caller's time, when layer after layer asks for `count` experts that are nearly all on disk.
fn misses(table: &ExpertTable, count: usize, kind: BatchKind) -> Result<f64> {
    let mut store = Store::open(table, &StoreOptions { ram_slots: 8 * LAYERS, ..Default::default() })?;
    let (mut rng, start) = (Rng::new(2), Instant::now());
    for layer in (0..LAYERS).cycle().take(table.total() / count) {
        let experts: Vec<usize> = (0..count).map(|n| if kind == Decode { rng.below(PER_LAYER) } else { n }).collect();
        store.acquire(layer, &experts, kind, |_| {})?;
    }
    Ok(store.counters().disk_bytes as f64 / start.elapsed().as_secs_f64())
}

pub fn report(folder: Option<&Path>) -> Result {
    let folder = tempfile::tempdir_in(folder.unwrap_or(Path::new(env!("CARGO_TARGET_TMPDIR"))))?;
    let path = folder.path().join("experts.gguf");
    let table = write_model(&path, LAYERS, [2048, 512, PER_LAYER])?;
    std::fs::File::open(&path)?.sync_all()?;
    let measurements: [(&str, &dyn Fn() -> Result<f64>); 8] = [
        ("loading from the page cache", &|| load(&table)),
        ("dd iflag=direct bs=2M", &|| dd(&path, "2M")),
        ("dd iflag=direct bs=16M", &|| dd(&path, "16M")),
        ("1 miss a layer", &|| misses(&table, 1, Decode)),
        ("2 misses a layer", &|| misses(&table, 2, Decode)),
        ("3 misses a layer", &|| misses(&table, 3, Decode)),
        ("8 misses a layer", &|| misses(&table, 8, Decode)),
        ("a prompt", &|| misses(&table, PER_LAYER, Prompt)),
    ];
    let mut rates = measurements.map(|_| [0.0; ROUNDS]);
    for round in 0..ROUNDS {
        for ((_, measure), rates) in measurements.iter().zip(&mut rates) {
            rates[round] = measure()? / 1e9;
        }
    }
    for ((name, _), mut rates) in measurements.into_iter().zip(rates) {
        rates.sort_by(f64::total_cmp);
        println!("{name}: {:.2} GB/s ({:.2} to {:.2})", rates[ROUNDS / 2], rates[0], rates[ROUNDS - 1]);
    }
    Ok(())
}
