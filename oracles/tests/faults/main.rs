//! Proves the oracles: each planted fault is caught and, if it is a kernel's, named, and a right engine raises no alarm.
//!
//! A test is named `device::planted::fault::weights` or `device::sound::family::weights::seed`. `STRATA_SEEDS` sets the
//! number of seeds. If `STRATA_FAULTS_CSV` names a file, every oracle is tried in every test and a row is added to it;
//! `STRATA_OLD_REFERENCES` may then name a folder of version 1 references, to try their fixed bounds too.

mod edit;
mod faults;
mod misread;
mod subject;

use faults::{FAULTS, Fault, Planted};
use libtest_mimic::{Arguments, Failed, Trial};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::LazyLock;
use strata_oracles::truth::Findings;
use strata_runtime::{Device, KvFormat};
use subject::{Setting, Subject};

type Outcome<T = ()> = Result<T, Failed>;

const FAMILIES: [&str; 9] =
    ["qwen35moe", "qwen35", "granitemoe", "llama", "qwen4exp", "lfm2moe", "gemma4", "deepseek4", "glm5-next"];

static TABLE: LazyLock<Option<PathBuf>> = LazyLock::new(|| std::env::var_os("STRATA_FAULTS_CSV").map(PathBuf::from));

/// What each oracle made of a subject, if it was tried. `true` is a pass.
#[derive(Default)]
struct Verdicts {
    truth: Option<Findings>,
    reference: Option<bool>,
    old_reference: Option<bool>,
}

impl Verdicts {
    /// For the table, the oracles that are not `wanted` are tried too.
    fn of(subject: &Subject, seed: u64, [truth, reference]: [bool; 2], recorded: bool) -> Outcome<Self> {
        let mut verdicts = Self::default();
        if truth || TABLE.is_some() {
            verdicts.truth = Some(subject.examine(seed)?);
        }
        if recorded && (reference || TABLE.is_some()) {
            verdicts.reference = Some(subject.agrees(Path::new("references"))?);
            let old = std::env::var_os("STRATA_OLD_REFERENCES");
            verdicts.old_reference = old.map(|folder| subject.agrees(folder.as_ref())).transpose()?;
        }
        Ok(verdicts)
    }

    fn note(&self, setting: Setting, fault: &str, seed: u64) -> Outcome {
        let Some(table) = &*TABLE else { return Ok(()) };
        let word = |passes: Option<bool>| passes.map_or("", |passes| if passes { "pass" } else { "fail" });
        let decisive = self.truth.as_ref().and_then(Findings::decisive);
        let logits = self.truth.iter().flat_map(|it| it.prompt.iter().chain(&it.decode)).map(|it| it.share());
        let Setting { device, family, weights, kv } = setting;
        let row = format!(
            "{device},{family},{weights},{kv},{seed},{fault},{},{},{},{:.2},{:.2},\"{}\"\n",
            word(self.truth.as_ref().map(Findings::passes)),
            word(self.reference),
            word(self.old_reference),
            logits.fold(0.0, f64::max),
            decisive.map_or(0.0, |operation| operation.share().min(1e6)),
            decisive.map(|operation| operation.place.to_string()).unwrap_or_default(),
        );
        Ok(std::fs::File::options().create(true).append(true).open(table)?.write_all(row.as_bytes())?)
    }
}

fn planted(setting: Setting, fault: &Fault) -> Outcome {
    let subject = Subject::open(setting, Some(&fault.planted))?;
    let in_program = matches!(fault.planted, Planted::Program(_));
    let verdicts = Verdicts::of(&subject, 0, [!in_program, in_program], setting.is_recorded())?;
    verdicts.note(setting, fault.name, 0)?;
    let Some(findings) = verdicts.truth.filter(|_| !in_program) else {
        return if verdicts.reference == Some(false) { Ok(()) } else { Err("the reference oracle passes".into()) };
    };
    let named = findings.first_fault().map(|operation| (operation.place.layer, operation.place.name.as_str()));
    match (findings.passes(), named == fault.place) {
        (false, true) => Ok(()),
        _ => Err(format!("expected {:?}, but the decisive operation is {:?}", fault.place, findings.decisive()).into()),
    }
}

fn sound(setting: Setting, seed: u64) -> Outcome {
    let recorded = seed < KvFormat::ALL.len() as u64 && setting.is_recorded();
    let verdicts = Verdicts::of(&Subject::open(setting, None)?, seed, [true, false], recorded)?;
    verdicts.note(setting, "", seed)?;
    match verdicts.truth {
        Some(findings) if !findings.passes() => {
            let Findings { prompt, decode, unsteady, .. } = &findings;
            Err(format!("{:?}\n{prompt:?}\n{decode:?}\nunsteady: {unsteady:?}", findings.decisive()).into())
        }
        _ if verdicts.reference == Some(false) => Err("the reference oracle fails".into()),
        _ => Ok(()),
    }
}

fn main() -> ExitCode {
    let seeds: u64 = std::env::var("STRATA_SEEDS").map_or(1, |seeds| seeds.parse().expect("STRATA_SEEDS is a number"));
    let mut trials = Vec::new();
    for device in [Device::Cpu, Device::Cuda] {
        let first = trials.len();
        for (turn, weights) in ["f32", "q4_k"].into_iter().enumerate() {
            for fault in FAULTS {
                let setting = Setting { device, family: fault.family, weights, kv: fault.kv };
                let name = format!("{device}::planted::{}::{weights}", fault.name.replace([' ', '-'], "_"));
                trials.push(Trial::test(name, move || planted(setting, fault)));
            }
            for (family, turn) in FAMILIES.into_iter().zip(3 * turn..) {
                for seed in 0..seeds {
                    let kv = KvFormat::ALL[(turn + seed as usize) % KvFormat::ALL.len()];
                    let name = format!("{device}::sound::{family}::{weights}::{seed}");
                    trials.push(Trial::test(name, move || sound(Setting { device, family, weights, kv }, seed)));
                }
            }
        }
        if device == Device::Cuda && strata_cuda::open(0, strata_cuda::KernelCache::On).is_err() {
            let absent = trials.split_off(first);
            trials.extend(absent.into_iter().map(|trial| trial.with_ignored_flag(true)));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
