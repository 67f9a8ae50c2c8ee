//! Reshapes an ordinary history for a template that would refuse it, or leave its tools out.

use std::collections::HashMap;

use serde_json::{Map, Value};

use super::capabilities::{Capabilities, EFFORT_ARGUMENT, EFFORTS};
use super::python::spaced_json;
use super::variables::Variables;
use crate::chat::counted::Counted;
use crate::text::chat_format::ChatFormat;
use crate::text::tool_calls::{MISTRAL_ID_LEN, ToolCallFormat};
use crate::{Error, Message, Role};

type Messages = Vec<Counted<Message>>;

/// Stands for the assistant where a template wants a reply between a tool's result and a user's message.
const NO_REPLY: &str = "(no reply)";

/// The efforts that gpt-oss was trained with. Its template prints any other as it is.
const HARMONY_EFFORTS: [&str; 3] = ["low", "medium", "high"];

/// Makes the changes that a template is known to need. A history that it can show whole stays as it is.
pub(super) fn fit(
    variables: &mut Variables,
    template: &Capabilities,
    chat_format: &ChatFormat,
) -> Result<(), Error> {
    let messages = &mut variables.messages;
    if chat_format.has_channels() {
        *messages = one_system_message(messages);
        fit_harmony_effort(&mut variables.arguments)?;
    } else {
        choose_nearest_effort(&mut variables.arguments, &template.efforts);
    }
    let is_native = chat_format.is_native;
    if !is_native || !template.shows_results {
        *messages = results_as_user_messages(messages);
    }
    if !is_native || !template.shows_calls {
        spell_calls(messages, chat_format.calls);
    }
    if !is_native && !variables.tools.is_empty() {
        offer_tools(messages, std::mem::take(&mut variables.tools));
    }
    if template.needs_string_defaults {
        spell_defaults(&mut variables.tools);
    }
    if template.refuses_parallel_calls {
        *messages = one_call_to_a_message(messages);
    }
    if template.refuses_text_beside_reasoning {
        text_of_calls_as_reasoning(messages);
    }
    if template.refuses_long_ids {
        shorten_ids(messages);
    }
    if !template.shows_system && messages.iter().any(|message| message.role == Role::System) {
        *messages = merge_runs(&Vec::from_iter(messages.iter().map(system_as_user)));
    }
    Ok(())
}

/// Replaces one of [`EFFORTS`] by the nearest that is `accepted`, and by the greater of two as near.
fn choose_nearest_effort(arguments: &mut Map<String, Value>, accepted: &[&str]) {
    let rank = |effort: &str| EFFORTS.iter().position(|known| *known == effort);
    let Some(asked) = arguments
        .get(EFFORT_ARGUMENT)
        .and_then(Value::as_str)
        .and_then(rank)
    else {
        return;
    };
    let ranks = accepted.iter().rev().copied().filter_map(rank);
    if let Some(nearest) = ranks.min_by_key(|rank| rank.abs_diff(asked)) {
        arguments.insert(EFFORT_ARGUMENT.into(), EFFORTS[nearest].into());
    }
}

fn fit_harmony_effort(arguments: &mut Map<String, Value>) -> Result<(), Error> {
    choose_nearest_effort(arguments, &HARMONY_EFFORTS);
    match arguments.get(EFFORT_ARGUMENT) {
        Some(effort) if HARMONY_EFFORTS.iter().all(|known| effort != known) => Err(Error::Text(
            format!("{EFFORT_ARGUMENT} must be one of {}", EFFORTS.join(", ")),
        )),
        _ => Ok(()),
    }
}

/// Joins the opening system messages and makes later ones a user's, as gpt-oss's template would drop all but the first.
fn one_system_message(messages: &[Counted<Message>]) -> Messages {
    let opening_len = messages
        .iter()
        .take_while(|message| message.role == Role::System)
        .count();
    let (opening, rest) = messages.split_at(opening_len);
    let mut reshaped = merge_runs(opening);
    reshaped.extend(rest.iter().map(system_as_user));
    reshaped
}

fn system_as_user(message: &Counted<Message>) -> Counted<Message> {
    match message.role {
        Role::System => with_role(message, Role::User),
        _ => message.clone(),
    }
}

/// The history in the strictest order that templates ask for: one system message at most, then a user's, and from
/// there on the user and the assistant by turns, with results only after calls.
pub(super) fn alternate(messages: &[Counted<Message>]) -> Messages {
    let mut ordered = Messages::new();
    for message in messages {
        let previous = ordered.last().map(|previous| previous.role);
        let awaits_result = ordered
            .last()
            .is_some_and(|previous| previous.role == Role::Tool || !previous.tool_calls.is_empty());
        let has_begun = previous.is_some_and(|role| role != Role::System);
        let message = match message.role {
            Role::Assistant if message.is_blank() => continue,
            Role::System if has_begun => with_role(message, Role::User),
            Role::Tool if !awaits_result => with_role(message, Role::User),
            _ => message.clone(),
        };
        match message.role {
            Role::Assistant if !has_begun => ordered.push(Counted::new(Message::user(""))),
            Role::User if awaits_result => ordered.push(Counted::new(Message::assistant(NO_REPLY))),
            _ => {}
        }
        ordered.push(message);
    }
    merge_runs(&ordered)
}

fn with_role(message: &Message, role: Role) -> Counted<Message> {
    Counted::new(Message::new(role, &message.content))
}

/// Joins the messages in a row that have one role, with a blank line between their texts.
fn merge_runs(messages: &[Counted<Message>]) -> Messages {
    let can_merge = |a: &Counted<Message>, b: &Counted<Message>| {
        a.role == b.role && a.role != Role::Tool && a.tool_calls.is_empty()
    };
    let merge = |run: &[Counted<Message>]| match run {
        [only] => only.clone(),
        _ => {
            let texts = run
                .iter()
                .map(|message| message.content.as_str())
                .filter(|text| !text.is_empty());
            let content = Vec::from_iter(texts).join("\n\n");
            Counted::new(Message {
                content,
                part_ends: Vec::new(),
                ..Message::clone(&run[run.len() - 1])
            })
        }
    };
    messages.chunk_by(can_merge).map(merge).collect()
}

/// Many templates insist that roles alternate, so results in a row become one message.
fn results_as_user_messages(messages: &[Counted<Message>]) -> Messages {
    let mut reshaped = Messages::with_capacity(messages.len());
    let mut names = HashMap::new();
    for run in messages.chunk_by(|a, b| a.role == Role::Tool && b.role == Role::Tool) {
        if run[0].role != Role::Tool {
            names.extend(run[0].tool_calls.iter().map(|call| (&call.id, &call.name)));
            reshaped.push(run[0].clone());
            continue;
        }
        let results = run.iter().map(|result| {
            let of_call = result
                .tool_call_id
                .as_ref()
                .and_then(|id| names.get(id).copied());
            let name = of_call
                .or(result.name.as_ref())
                .map_or("The tool", String::as_str);
            // One long name could otherwise be copied for any number of results.
            format!("{name:.256} returned: {}", result.content)
        });
        reshaped.push(Counted::new(Message::user(
            Vec::from_iter(results).join("\n"),
        )));
    }
    reshaped
}

/// Moves calls into their message's content, as the model would write them.
fn spell_calls(messages: &mut Messages, format: &dyn ToolCallFormat) {
    for message in messages
        .iter_mut()
        .filter(|message| !message.tool_calls.is_empty())
    {
        let separator = if message.content.is_empty() { "" } else { "\n" };
        let content = format!(
            "{}{separator}{}",
            message.content,
            format.spell(&message.tool_calls)
        );
        *message = Counted::new(Message {
            reasoning: message.reasoning.clone(),
            ..Message::new(message.role, content)
        });
    }
}

/// Lists the tools in the system prompt.
fn offer_tools(messages: &mut Messages, tools: Vec<Value>) {
    let lines = tools.into_iter().map(|mut tool| {
        if let Some(function) = tool["function"].as_object_mut() {
            function.shift_remove("strict");
        }
        spaced_json(&tool["function"])
    });
    let offer = format!(
        "You can call these tools:\n{}\nTo call one, reply with only {{\"name\": its name, \"arguments\": an object}}.",
        Vec::from_iter(lines).join("\n")
    );
    match messages
        .first_mut()
        .filter(|first| first.role == Role::System)
    {
        Some(system) => {
            *system = Counted::new(Message::system(format!("{}\n\n{offer}", system.content)))
        }
        None => messages.insert(0, Counted::new(Message::system(offer))),
    }
}

/// Writes the default of each parameter that has choices as a string of JSON, unless it is a string.
fn spell_defaults(tools: &mut [Value]) {
    let lists = tools.iter_mut().filter_map(|tool| {
        tool.pointer_mut("/function/parameters/properties")?
            .as_object_mut()
    });
    for parameter in lists.flat_map(|list| list.values_mut()) {
        let has_choices = parameter.get("enum").or(parameter.get("oneOf")).is_some();
        if let Some(default) = parameter
            .get_mut("default")
            .filter(|default| has_choices && !default.is_string())
        {
            *default = spaced_json(default).into();
        }
    }
}

/// Gives each call a message of its own, with its result directly after it.
fn one_call_to_a_message(messages: &[Counted<Message>]) -> Messages {
    let mut reshaped = Messages::with_capacity(messages.len());
    for run in messages.chunk_by(|_, next| next.role == Role::Tool) {
        let (message, results) = run.split_first().expect("a run is not empty");
        if message.tool_calls.len() < 2 {
            reshaped.extend_from_slice(run);
            continue;
        }
        let calls = message.tool_calls.iter().enumerate();
        let index_of: HashMap<&String, usize> = calls
            .clone()
            .map(|(index, call)| (&call.id, index))
            .collect();
        let mut ordered = Vec::new();
        for (index, call) in calls {
            let mut single = Message {
                tool_calls: vec![call.clone()],
                ..Message::assistant("")
            };
            if index == 0 {
                single.content = message.content.clone();
                single.reasoning = message.reasoning.clone();
            }
            ordered.push((index, Counted::new(single)));
        }
        for (position, result) in results.iter().enumerate() {
            let index = result.tool_call_id.as_ref().and_then(|id| index_of.get(id));
            ordered.push((index.copied().unwrap_or(position), result.clone()));
        }
        ordered.sort_by_key(|(index, _)| *index);
        reshaped.extend(ordered.into_iter().map(|(_, message)| message));
    }
    reshaped
}

fn text_of_calls_as_reasoning(messages: &mut Messages) {
    for message in messages {
        if !(message.tool_calls.is_empty()
            || message.content.is_empty()
            || message.reasoning.is_empty())
        {
            *message = Counted::new(Message {
                reasoning: format!("{}\n\n{}", message.reasoning, message.content),
                tool_calls: message.tool_calls.clone(),
                ..Message::assistant("")
            });
        }
    }
}

/// Replaces each id that Mistral's templates would refuse with a hash of it.
fn shorten_ids(messages: &mut Messages) {
    let shorten = |id: &mut String| {
        if id.len() != MISTRAL_ID_LEN || !id.is_ascii() {
            *id = blake3::hash(id.as_bytes()).to_hex()[..MISTRAL_ID_LEN].into();
        }
    };
    for message in messages {
        if message.role != Role::Tool && message.tool_calls.is_empty() {
            continue;
        }
        let mut changed = Message::clone(message);
        for call in &mut changed.tool_calls {
            shorten(&mut call.id);
        }
        if changed.role == Role::Tool {
            shorten(changed.tool_call_id.get_or_insert_default());
        }
        *message = Counted::new(changed);
    }
}
