//! Tools for a template that knows of none.

use std::collections::HashMap;

use serde_json::json;

use super::template::spaced_json;
use crate::chat::counted::Counted;
use crate::{Message, Role, Tool};

/// Puts tools, calls and results into the three roles that every template knows.
pub(super) fn without_tool_roles(
    messages: &[Counted<Message>],
    tools: &[Tool],
) -> Vec<Counted<Message>> {
    let mut plain = Vec::with_capacity(messages.len() + 1);
    let mut names = HashMap::new();
    // Many templates insist that roles alternate, so results in a row become one message.
    for run in messages.chunk_by(|a, b| a.role == Role::Tool && b.role == Role::Tool) {
        let message = &run[0];
        for call in &message.tool_calls {
            names.insert(&call.id, call.name.as_str());
        }
        if message.role == Role::Tool {
            let results = run.iter().map(|result| {
                let name = result.tool_call_id.as_ref().and_then(|id| names.get(id));
                // One long name could otherwise be copied for any number of results.
                format!(
                    "{:.256} returned: {}",
                    name.unwrap_or(&"The tool"),
                    result.content
                )
            });
            plain.push(Counted::new(Message::user(
                Vec::from_iter(results).join("\n"),
            )));
        } else if message.tool_calls.is_empty() {
            plain.push(message.clone());
        } else {
            let calls = message.tool_calls.iter().map(|call| {
                spaced_json(&json!({ "name": call.name, "arguments": call.arguments }))
            });
            let content = Some(message.content.clone()).filter(|text| !text.is_empty());
            let lines: Vec<_> = content.into_iter().chain(calls).collect();
            plain.push(Counted::new(Message {
                reasoning: message.reasoning.clone(),
                ..Message::new(message.role, lines.join("\n"))
            }));
        }
    }
    if !tools.is_empty() {
        let list = tools.iter().map(|tool| spaced_json(&json!({ "name": tool.name, "description": tool.description, "parameters": tool.parameters })));
        let offer = format!(
            "You can call these tools:\n{}\nTo call one, reply with only {{\"name\": its name, \"arguments\": an object}}.",
            list.collect::<Vec<_>>().join("\n")
        );
        match plain.first_mut().filter(|first| first.role == Role::System) {
            Some(system) => {
                *system = Counted::new(Message::system(format!("{}\n\n{offer}", system.content)));
            }
            None => plain.insert(0, Counted::new(Message::system(offer))),
        }
    }
    plain
}
