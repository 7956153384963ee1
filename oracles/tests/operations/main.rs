//! Every operation on every backend, against the interpreter and against itself.
//!
//! A test is named `backend::operation::case`, and the cases at the size of a real model have `real` in their name.
//! With `--nocapture`, each comparison prints its errors beside its bound.

mod attend;
mod bounds;
mod convolve;
mod delta_rule;
mod dense;
mod desktop;
mod encoder;
mod experts;
mod guest;
mod head;
mod invariance;
mod model;
mod pair;
mod pass;
mod pool;
mod programs;
mod refusals;
mod rings;
mod select;
mod sketch;
mod streams;
mod target;
mod weights;

use libtest_mimic::{Arguments, Failed, Trial};
use std::process::ExitCode;
use std::sync::LazyLock;
use strata_ops::BatchKind;
use target::Target;

type Outcome<T = ()> = Result<T, Failed>;

static ARGUMENTS: LazyLock<Arguments> = LazyLock::new(Arguments::from_args);

/// Collects the tests of one backend.
struct Suite<'a> {
    target: Target,
    heavy: bool,
    trials: &'a mut Vec<Trial>,
}

impl Suite<'_> {
    fn add(&mut self, name: impl std::fmt::Display, test: impl FnOnce(Target) -> Outcome + Send + 'static) {
        let target = self.target;
        let name = name.to_string().to_lowercase();
        if !target.takes(&name) {
            return;
        }
        let name = format!("{target}::{name}").to_lowercase();
        // A software driver takes many seconds to build each kernel.
        let on_request = (self.heavy || matches!(target, Target::Vulkan(_))) && !target.is_fast();
        if on_request && !target.is_foremost() {
            return;
        }
        let trial = Trial::test(&name, {
            let name = name.clone();
            move || bounds::labelled(name, || test(target))
        });
        self.trials.push(trial.with_ignored_flag(on_request || !target.is_available()));
    }

    /// Takes tests that run on the GPU, and with `--ignored` on the fastest CPU kernels.
    fn heavy(&mut self) -> Suite<'_> {
        Suite { target: self.target, heavy: true, trials: self.trials }
    }

    /// Adds a test for each kind of batch.
    fn both(
        &mut self,
        name: impl std::fmt::Display,
        test: impl Fn(Target, BatchKind) -> Outcome + Copy + Send + 'static,
    ) {
        for kind in [BatchKind::Decode, BatchKind::Prompt] {
            self.add(format!("{name}::{kind:?}"), move |target| test(target, kind));
        }
    }
}

fn ensure(condition: bool, problem: impl FnOnce() -> String) -> Outcome {
    if condition { Ok(()) } else { Err(problem().into()) }
}

/// Says where a failure happened.
fn at<T, E: Into<Failed>>(place: impl std::fmt::Debug, result: Result<T, E>) -> Outcome<T> {
    result.map_err(|error| format!("{place:?}: {}", error.into().message().unwrap_or_default()).into())
}

/// What `strata doctor` runs.
fn self_test(suite: &mut Suite) {
    if suite.target.is_gpu() {
        suite.add("self_test", |target| Ok(strata_gpu::self_test(&target.gpu()?)?));
    }
}

fn main() -> ExitCode {
    let mut trials = Vec::new();
    // The slowest come first, so that no core is left alone with one at the end.
    let modules = [
        attend::add,
        select::add,
        invariance::add,
        desktop::add,
        experts::add,
        delta_rule::add,
        guest::add,
        head::add,
        dense::add,
        encoder::add,
        pool::add,
        convolve::add,
        streams::add,
        rings::add,
        refusals::add,
        self_test,
    ];
    for add in modules {
        for target in Target::ALL {
            add(&mut Suite { target, heavy: false, trials: &mut trials });
        }
    }
    libtest_mimic::run(&ARGUMENTS, trials).exit_code()
}
