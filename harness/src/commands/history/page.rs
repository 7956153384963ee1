//! The history as one HTML page, with no script and nothing to fetch.

use super::chart;
use super::series::{Group, Order, Series};
use crate::format::{change, count, number, xml};
use crate::metric::Metric;
use anyhow::Result;

/// How every such page starts.
pub const START: &str = "<!DOCTYPE html>\n<!-- strata-bench history -->\n";

const HEAD: &str = r#"<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Strata's benchmarks over time</title>
<style>
body { font: 15px/1.45 sans-serif; max-width: 1320px; margin: 1.5em auto; padding: 0 1em; color: #222; background: #fff }
h2 { border-bottom: 1px solid #ccc; margin-top: 2em }
h3 { margin-bottom: 0 }
svg { max-width: 100%; height: auto }
table { border-collapse: collapse; display: block; overflow-x: auto }
th, td { padding: .2em .8em; border-bottom: 1px solid #e1e1e1; text-align: left }
summary { cursor: pointer; margin: .5em 0 }
.better { color: #00785a } .worse { color: #b34700 } .aside { color: #5a5a5a }
</style>
<h1>Strata's benchmarks over time</h1>
"#;

/// Their charts are always open. Others are open only if they have a change point.
const MAIN: [Metric; 4] = [Metric::Decode, Metric::Prefill, Metric::TtftP99, Metric::TaskAccuracy];

fn table(header: &[&str], rows: &[String]) -> String {
    format!("<table>\n<tr><th>{}\n{}</table>\n", header.join("<th>"), rows.concat())
}

pub fn html(groups: &[Group], order: Order) -> Result<String> {
    let order = match order {
        Order::Repository => "Commits are in the repository's order.",
        Order::Time => {
            "Where the repository lacks one of an arm's commits, they are in the order in which they first ran."
        }
    };
    let mut page = format!(
        "{START}{HEAD}<p class=aside>A point is the median of a commit's runs, and its whisker spans their intervals. \
         A + after a commit means that it had uncommitted changes. {order}\n<h2>Change points</h2>\n{}",
        change_points(groups)
    );
    for (index, group) in groups.iter().enumerate() {
        if index == 0 || groups[index - 1].machine != group.machine {
            page += &format!("<h2>{}</h2>\n", xml(&group.machine));
        }
        page += &format!("<h3 id=arm-{index}>{}</h3>\n<p class=aside>{}</p>\n", xml(&group.name), xml(&group.settings));
        let is_main = |series: &Series| MAIN.contains(&series.metric) || !series.steps.is_empty();
        let moves = |series: &Series| series.points.iter().any(|point| point.value != series.points[0].value);
        let (moving, steady): (Vec<_>, Vec<_>) = group.series.iter().partition(|series| moves(series));
        let (main, others): (Vec<_>, Vec<_>) = moving.iter().partition(|series| is_main(series));
        let charts = |all: &[&Series]| all.iter().map(|series| chart::draw(series)).collect::<Result<String>>();
        page += &charts(&main)?;
        if !others.is_empty() {
            let name = count(others.len(), "more metric");
            page += &format!("<details><summary>{name}</summary>\n{}</details>\n", charts(&others)?);
        }
        let row = |Series { metric, points, .. }: &&Series| {
            let (first, last) = (xml(&points[0].label), xml(&points[points.len() - 1].label));
            format!(
                "<tr><td>{}<td>{}<td>{}<td>{first}<td>{last}\n",
                metric.title(),
                number(points[0].value),
                points.len()
            )
        };
        if !steady.is_empty() {
            let open = if moving.is_empty() { " open" } else { "" };
            let rows: Vec<_> = steady.iter().map(row).collect();
            let (name, table) =
                (count(rows.len(), "metric"), table(&["metric", "value", "commits", "first", "last"], &rows));
            page += &format!("<details{open}><summary>{name} with one value</summary>\n{table}</details>\n");
        }
    }
    Ok(page + "</html>\n")
}

fn change_points(groups: &[Group]) -> String {
    let mut rows = Vec::new();
    for (index, group) in groups.iter().enumerate() {
        for Series { metric, points, steps } in &group.series {
            rows.extend(steps.iter().map(|step| {
                let word = if step.is_better(*metric) { "better" } else { "worse" };
                let cells =
                    [&points[step.at - 1].label, &points[step.at].label, &number(step.before), &number(step.after)];
                format!(
                    "<tr><td>{}<td><a href=\"#arm-{index}\">{}</a><td>{}<td>{}<td class={word}>{} {word}\n",
                    xml(&group.machine),
                    xml(&group.name),
                    metric.title(),
                    cells.map(|cell| xml(cell)).join("<td>"),
                    step.ratio().map(change).unwrap_or_default(),
                )
            }));
        }
    }
    let header = ["machine", "arm", "metric", "last before", "first after", "before", "after", "change"];
    if rows.is_empty() { "<p>None was found.\n".to_owned() } else { table(&header, &rows) }
}
