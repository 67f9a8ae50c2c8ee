//! Finds out what a chat template can show, by rendering short conversations when the model is opened.

use serde_json::{Map, Value, json};

use super::image_marks::mark;
use super::jinja::{Fuel, Jinja};
use super::variables::{ContentStyle, Variables, tool_json};
use crate::chat::counted::Counted;
use crate::text::check_text_len;
use crate::{Message, Role, Tool, ToolCall};

/// Words that no template has of its own.
const SOUGHT: &str = "quokka_sought";
const SECOND_PART: &str = "quokka_second";
const SHORT_ID: &str = "a1b2c3d4e";
const LONG_ID: &str = "call_0123456789abcdef01234567";
/// A sample may render to as much text as would fill a context of this many tokens.
const SAMPLE_CONTEXT: usize = 1 << 15;
/// The efforts of reasoning that clients ask for, from the least to the most.
pub(super) const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
pub(super) const EFFORT_ARGUMENT: &str = "reasoning_effort";
const ROLES: [Role; 4] = [Role::System, Role::User, Role::Assistant, Role::Tool];

#[derive(Debug)]
pub(super) struct Capabilities {
    pub shows_system: bool,
    pub shows_tools: bool,
    pub shows_calls: bool,
    pub shows_results: bool,
    /// Whether it refuses a message with several calls, or shows only the first.
    pub refuses_parallel_calls: bool,
    /// Whether it refuses a message with calls that has both text and reasoning.
    pub refuses_text_beside_reasoning: bool,
    pub refuses_long_ids: bool,
    /// Whether it takes only a string as the default of a parameter that has choices.
    pub needs_string_defaults: bool,
    /// Those of [`EFFORTS`] that it does not refuse.
    pub efforts: Vec<&'static str>,
    pub content: ContentStyle,
}

fn render(
    jinja: &Jinja,
    style: &ContentStyle,
    messages: Vec<Message>,
    tool: Option<&str>,
) -> Option<String> {
    let variables = Variables {
        messages: messages.into_iter().map(Counted::new).collect(),
        tools: Vec::from_iter(tool.map(|name| tool_json(&Tool::new(name, "A tool.", Value::Null)))),
        ..Variables::default()
    };
    render_variables(jinja, style, &variables)
}

/// A conversation of one user's message, with this effort of reasoning.
fn with_effort(effort: &str) -> Variables {
    Variables {
        messages: vec![Counted::new(Message::user("Hi"))],
        arguments: Map::from_iter([(EFFORT_ARGUMENT.into(), effort.into())]),
        ..Variables::default()
    }
}

/// A conversation of one user's message, with a tool whose parameter has choices and this default.
fn with_default(default: Value) -> Variables {
    let parameters = json!({ "type": "object", "properties": { "key": { "type": "string", "enum": ["a"], "default": default } } });
    Variables {
        messages: vec![Counted::new(Message::user("Hi"))],
        tools: vec![tool_json(&Tool::new("f", "A tool.", parameters))],
        ..Variables::default()
    }
}

fn render_variables(jinja: &Jinja, style: &ContentStyle, variables: &Variables) -> Option<String> {
    let check = |bytes| check_text_len(bytes, SAMPLE_CONTEXT);
    jinja
        .render(variables.to_value(style), Fuel::Quick, &check)
        .ok()
}

/// A conversation around a message of these parts.
fn around_parts(role: Role, parts: &[&str]) -> Vec<Message> {
    let mut message = Message::from_parts(role, parts);
    message.tool_call_id = (role == Role::Tool).then(|| SHORT_ID.into());
    around(message)
}

impl Capabilities {
    /// Finds the roles for whose images the template writes `marker` itself.
    pub fn probe_images(&mut self, jinja: &Jinja, marker: &str) {
        self.content.image_marker = marker.into();
        let style = ContentStyle {
            roles_with_images: ROLES.into(),
            ..self.content.clone()
        };
        let shows_image = |role: &Role| {
            let text = render(
                jinja,
                &style,
                around_parts(*role, &[SOUGHT, &mark(0), SECOND_PART]),
                None,
            )
            .unwrap_or_default();
            let between = text
                .split_once(SOUGHT)
                .and_then(|(_, rest)| rest.split_once(SECOND_PART));
            between.is_some_and(|(between, _)| between.contains(marker))
        };
        self.content.roles_with_images = ROLES.into_iter().filter(shows_image).collect();
    }

    pub fn probe(jinja: &Jinja) -> Self {
        let shows_user = |needs_parts| {
            let style = ContentStyle {
                needs_parts,
                ..ContentStyle::default()
            };
            render(jinja, &style, vec![Message::user(SOUGHT)], None)
                .is_some_and(|text| text.contains(SOUGHT))
        };
        let style = ContentStyle {
            roles_with_parts: ROLES.into(),
            needs_parts: !shows_user(false) && shows_user(true),
            ..ContentStyle::default()
        };
        let renders = |variables| render_variables(jinja, &style, &variables).is_some();
        let render = |messages, tool| render(jinja, &style, messages, tool);
        let shows =
            |messages, tool| render(messages, tool).is_some_and(|text| text.contains(SOUGHT));
        let accepts = |messages| render(messages, Some("f")).is_some();
        let takes_parts = |role: &Role| {
            // A template that expects a string may print the list itself, with its quotes.
            let is_quoted = |text: &str| {
                ['\'', '"']
                    .iter()
                    .any(|quote| text.contains(&format!("{quote}text{quote}")))
            };
            render(around_parts(*role, &[SOUGHT, SECOND_PART]), None).is_some_and(|text| {
                text.contains(SOUGHT) && text.contains(SECOND_PART) && !is_quoted(&text)
            })
        };
        let with_calls = |change: fn(&mut Message), ids| {
            let mut round = tool_round("f", ids);
            change(&mut round[1]);
            round
        };
        let two_calls = with_calls(
            |message| message.tool_calls[1].name = SOUGHT.into(),
            &[SHORT_ID, "f5g6h7i8j"],
        );
        let explained_call = with_calls(
            |message| {
                message.content = "Wait.".into();
                message.reasoning = "I must look.".into();
            },
            &[SHORT_ID],
        );
        let shows_calls = shows(tool_round(SOUGHT, &[SHORT_ID]), Some("f"));
        let accepts_one_call = accepts(tool_round("f", &[SHORT_ID]));
        Self {
            shows_system: shows(around(Message::system(SOUGHT)), None),
            shows_tools: shows(vec![Message::user("Hi")], Some(SOUGHT)),
            shows_calls,
            shows_results: shows(
                around(Message::tool_result(&call("f", SHORT_ID), SOUGHT)),
                Some("f"),
            ),
            refuses_parallel_calls: accepts_one_call
                && render(two_calls, Some("f"))
                    .is_none_or(|text| shows_calls && !text.contains(SOUGHT)),
            refuses_text_beside_reasoning: accepts_one_call && !accepts(explained_call),
            needs_string_defaults: renders(with_default("a".into()))
                && !renders(with_default(Value::Null)),
            refuses_long_ids: accepts_one_call && !accepts(tool_round("f", &[LONG_ID])),
            efforts: EFFORTS
                .into_iter()
                .filter(|effort| renders(with_effort(effort)))
                .collect(),
            content: ContentStyle {
                roles_with_parts: ROLES.into_iter().filter(takes_parts).collect(),
                ..style.clone()
            },
        }
    }
}

fn call(name: &str, id: &str) -> ToolCall {
    ToolCall::new(id, name, Map::from_iter([("key".into(), "value".into())]))
}

/// A question, a message with a call for each id, and their results.
fn tool_round(name: &str, ids: &[&str]) -> Vec<Message> {
    let tool_calls = Vec::from_iter(ids.iter().map(|id| call(name, id)));
    let results = Vec::from_iter(
        tool_calls
            .iter()
            .map(|call| Message::tool_result(call, "Done")),
    );
    [
        vec![
            Message::user("Hi"),
            Message {
                tool_calls,
                ..Message::assistant("")
            },
        ],
        results,
    ]
    .concat()
}

/// The shortest regular conversation that holds `message`.
fn around(message: Message) -> Vec<Message> {
    match message.role {
        Role::System => vec![message, Message::user("Hi")],
        Role::User => vec![message],
        Role::Assistant => vec![Message::user("Hi"), message, Message::user("Hi")],
        Role::Tool => [&tool_round("f", &[SHORT_ID])[..2], &[message]].concat(),
    }
}
