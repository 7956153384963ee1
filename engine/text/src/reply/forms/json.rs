//! A call written as a JSON object, which every form may hold: `{"name": NAME, "arguments": {...}}`.

use crate::reply::draft::Draft;
use crate::reply::literal::JSON;
use crate::reply::scan::{Found, Miss, Scan};

const KEYS: [&str; 6] = ["name", "arguments", "parameters", "function", "type", "id"];

/// Whether such an object starts here, by its first key.
pub(in crate::reply) fn starts(mut scan: Scan) -> Found<bool> {
    Scan::succeeds(scan.expect("{").and_then(|it| it.spaces().one_of(&["\"", "'"])).and_then(|quote| {
        scan.one_of(&KEYS)?;
        scan.expect(quote).map(drop)
    }))
}

pub(in crate::reply) fn read(scan: &mut Scan, draft: &mut Draft) -> Found<()> {
    scan.expect("{")?;
    // OpenAI's shape has the name and the arguments in a second object.
    let (mut depth, mut has_arguments) = (1, false);
    while depth > 0 {
        if scan.spaces().optional(&["}"])?.is_some() {
            depth -= 1;
        } else if has_arguments && (scan.is_over() || scan.sees(&["]"])? || draft.sees_end(*scan)?) {
            draft.repaired = true;
            break;
        } else {
            match JSON.key(scan)?.as_str() {
                "function" if scan.spaces().optional(&["{"])?.is_some() => depth += 1,
                "name" | "function" => draft.name(&JSON.quoted(scan)?.ok_or(Miss::No)?)?,
                "arguments" | "parameters" => {
                    draft.arguments_at = Some((scan.rest.len(), true));
                    arguments(scan, draft)?;
                    has_arguments = true;
                }
                key @ ("type" | "id") if has_arguments || draft.tool.is_none() || !draft.takes(key) => {
                    JSON.quoted(scan)?.ok_or(Miss::No)?;
                }
                // The arguments were closed too early, or stand beside the name.
                key if draft.tool.is_some_and(|tool| tool.parameters["properties"].get(key).is_some()) => {
                    draft.repaired = true;
                    JSON.argument(key, scan, draft)?;
                }
                _ => return Err(Miss::No),
            }
        }
        if depth > 0 && scan.spaces().optional(&[","])?.is_some() && scan.spaces().is_over() {
            return Err(Miss::No);
        }
    }
    Ok(())
}

/// An object, a string that holds one, or `null`.
fn arguments(scan: &mut Scan, draft: &mut Draft) -> Found<()> {
    match JSON.quoted(scan)? {
        Some(encoded) if encoded.is_empty() => Ok(()),
        Some(encoded) => {
            let mut inner = Scan { rest: encoded.trim(), ended: true };
            JSON.arguments(&mut inner, draft)?;
            if inner.rest.is_empty() { Ok(()) } else { Err(Miss::No) }
        }
        None if scan.optional(&["null"])?.is_some() => Ok(()),
        None => JSON.arguments(scan, draft),
    }
}
