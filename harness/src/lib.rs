//! The strata-bench program: experiments, statistics, verdicts and reports.
