//! Whether the model reasons, how hard and for how long, and the template's other variables.
//!
//! Whatever a request says wins over the server's defaults, in whichever words each says it.

use strata_text::{Chat, Effort};

use crate::ReasoningDefault;
use crate::error::Result;
use crate::field::Field;
use crate::job::{Input, Job};
use crate::service::Service;

/// What a protocol knows of reasoning beyond the fields that all routes take.
#[derive(Default)]
pub struct Stated {
    /// It is off unless a switch turns it on, which a request's effort does not.
    pub needs_switch: bool,
    /// An effort that the conversation has set.
    pub effort: Option<Effort>,
}

pub fn configure(chat: &mut Chat, body: &Field, stated: Stated, service: &Service) -> Result<()> {
    let (defaults, given) = (&service.args.defaults, body.get("chat_template_kwargs"));
    let mut arguments = defaults.chat_template_kwargs.clone().unwrap_or_default();
    let default_switch = match (service.args.reasoning, arguments.shift_remove("enable_thinking")) {
        (ReasoningDefault::Auto, variable) => variable.and_then(|variable| variable.as_bool()),
        (choice, _) => Some(choice == ReasoningDefault::On),
    };
    let switch = switch(body)?;
    let nested = body.get("reasoning").get("effort").or(body.get("output_config").get("effort"));
    let effort = stated.effort.or(effort(&body.get("reasoning_effort").or(nested))?);
    chat.enable_thinking = match stated.needs_switch {
        true => switch.or(default_switch).or(defaults.reasoning_effort.is_none().then_some(false)),
        false => switch.or(default_switch.filter(|_| effort.is_none())),
    };
    let contradicts = |effort: &Effort| chat.enable_thinking == Some(true) && *effort <= Effort::Minimal;
    chat.reasoning_effort = effort.or(defaults.reasoning_effort.filter(|effort| !contradicts(effort)));
    arguments.retain(|name, _| match name.as_str() {
        "reasoning_effort" => effort.is_none(),
        "thinking" => switch.is_none(),
        _ => true,
    });
    arguments.extend(given.object()?.cloned().unwrap_or_default());
    chat.arguments = arguments;
    Ok(())
}

fn switch(body: &Field) -> Result<Option<bool>> {
    let variable = body.get("chat_template_kwargs").get("enable_thinking").or(body.get("enable_thinking"));
    body.get("thinking").object()?;
    let mode = body.get("thinking").get("type").text()?.map(|mode| mode != "disabled");
    Ok(variable.flag()?.or(mode).or(body.get("reasoning").get("enabled").flag()?))
}

pub fn effort(field: &Field) -> Result<Option<Effort>> {
    let level = field.text()?.filter(|level| !["", "auto", "default"].contains(level));
    level.map(|level| level.parse().map_err(|cause| field.error(format!("is not a level: {cause}")))).transpose()
}

pub fn budget(job: &mut Job, body: &Field, service: &Service) -> Result<()> {
    let defaults = &service.args.defaults;
    let flat = body.any(&["reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"]);
    let field = body.get("thinking").get("budget_tokens").or(body.get("reasoning").get("max_tokens")).or(flat);
    let limited = |count: &usize| *count < usize::MAX;
    job.reasoning_budget = field.limit()?.filter(limited).or(defaults.reasoning_budget.filter(limited));
    let effort = if let Input::Chat(chat) = &job.input { chat.reasoning_effort } else { None };
    let is_off = effort.map_or(service.args.reasoning == ReasoningDefault::Off, |effort| effort == Effort::None);
    job.bars_reasoning = switch(body)?.map_or(is_off, |on| !on);
    let message = body.get("reasoning_budget_message").text()?.or(defaults.reasoning_budget_message.as_deref());
    job.budget_message = message.unwrap_or_default().to_owned();
    Ok(())
}
