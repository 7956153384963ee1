//! The verdicts as JUnit XML. What could not be decided is a skipped test.

use super::{Report, verdict};
use crate::assess::{Change, Ruling};
use crate::format::{change, estimate, xml};
use crate::oracle::Outcome;

pub fn junit(report: &Report) -> String {
    let assessment = &report.assessment;
    let (outcome, detail) = match assessment.verdict.outcome {
        Ruling::Pass => (Outcome::Pass, verdict::remarks(&assessment.verdict)),
        Ruling::NotChecked => (Outcome::NoReference, verdict::remarks(&assessment.verdict)),
        Ruling::Fail => (Outcome::Fail, assessment.failures.join("; ")),
    };
    let mut cases = vec![("verdict", "the run".to_owned(), outcome, detail)];
    for check in &assessment.checks {
        cases.push((
            "oracle",
            format!("{}: {}", check.arms.join(", "), check.oracle),
            check.outcome,
            check.detail.clone(),
        ));
    }
    for bound in &assessment.bounds {
        cases.push(("gate", format!("{}: {}", bound.arm, bound.metric.name()), bound.outcome, bound.detail.clone()));
    }
    for comparison in &assessment.comparisons {
        let outcome = match comparison.change {
            Change::Inconclusive => Outcome::NoReference,
            change => Outcome::of(change != Change::Regressed),
        };
        let ratio = comparison.ratio.map(|ratio| estimate(&ratio, change)).unwrap_or_default();
        let name = format!("{}: {}", comparison.arm, comparison.metric.name());
        cases.push(("comparison", name, outcome, format!("{} {ratio}", comparison.change)));
    }
    let count = |outcome| cases.iter().filter(|case| case.2 == outcome).count();
    let mut text = format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuite name=\"{}\" tests=\"{}\" failures=\"{}\" skipped=\"{}\">\n",
        xml(&report.experiment.name),
        cases.len(),
        count(Outcome::Fail),
        count(Outcome::NoReference),
    );
    for (class, name, outcome, detail) in &cases {
        let body = match outcome {
            Outcome::Pass => format!("<system-out>{}</system-out>", xml(detail)),
            Outcome::Fail => format!("<failure message=\"{}\"/>", xml(detail)),
            Outcome::NoReference => format!("<skipped message=\"{}\"/>", xml(detail)),
        };
        text += &format!("  <testcase classname=\"{class}\" name=\"{}\">{body}</testcase>\n", xml(name));
    }
    text + "</testsuite>\n"
}
