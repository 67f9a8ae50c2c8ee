//! Constrained output, tool calls and reasoning, in each model's own format.

use actorlm::{
    Completion, Device, Error, FinishReason, Message, Runtime, Sampling, Session, SessionOptions,
    Speculation, Tool, ToolChoice, Turn,
};
use serde_json::{Value, json};

use crate::fixtures::{
    Altered, TINY, builder, complete, complete_all, greedy, read_json, sized, start, tiny,
};

/// Enough of each family's template to show what it is given, with the marks that tell the family.
const TEMPLATE: &str = "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}{% for message in messages %}\
    <|im_start|>{{ message.role }}:{{ message.content }}{% for call in message.tool_calls %}\
    OPEN{{ call.function.name }}{{ call.function.arguments | tojson }}CLOSE{% endfor %}<|im_end|>{% endfor %}\
    <|im_start|>{% if enable_thinking is defined %}THINK{% if not enable_thinking %}DONE{% endif %}{% endif %}{# MORE #}";

/// The tiny model, with the last of its merged tokens made into a family's marks.
fn with_marks(marks: &[&str], special: bool) -> Altered {
    // Harmony has a mark with the spelling of the tiny model's end token.
    let end = if marks.contains(&"<|end|>") {
        "<|return|>"
    } else {
        "<|end|>"
    };
    let original = read_json(format!("{TINY}/tokenizer.json")).to_string();
    let mut tokenizer: Value = serde_json::from_str(&original.replace("<|end|>", end)).unwrap();
    let first = 333 - marks.len();
    tokenizer["model"]["vocab"]
        .as_object_mut()
        .unwrap()
        .retain(|_, id| id.as_u64() < Some(first as u64));
    tokenizer["model"]["merges"]
        .as_array_mut()
        .unwrap()
        .truncate(first - 260);
    let added = tokenizer["added_tokens"].as_array_mut().unwrap();
    for (id, mark) in (first..).zip(marks) {
        added.push(json!({ "id": id, "content": mark, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false, "special": special }));
    }
    let names = ["OPEN", "CLOSE", "THINK", "DONE", "MORE"]
        .into_iter()
        .zip(marks.iter().copied().chain(["ipython"; 5]));
    let template = names.fold(TEMPLATE.to_owned(), |template, (name, mark)| {
        template.replace(name, mark)
    });
    Altered::of(TINY).set("tokenizer.json", tokenizer).set(
        "tokenizer_config.json",
        json!({ "chat_template": template, "eos_token": end }),
    )
}

fn qwen() -> Altered {
    with_marks(
        &["<tool_call>", "</tool_call>", "<think>", "</think>"],
        false,
    )
}

fn gemma() -> Altered {
    with_marks(
        &[
            "<|tool_call>",
            "<tool_call|>",
            "<|channel>",
            "<channel|>",
            "<|\"|>",
        ],
        true,
    )
}

fn tools() -> SessionOptions {
    let place = json!({
        "type": "object",
        "properties": {
            "city": { "type": "string", "maxLength": 5 },
            "days": { "type": "array", "items": { "$ref": "#/$defs/day" }, "minItems": 1, "maxItems": 2 },
            "unit": { "anyOf": [{ "enum": ["C", "F"] }, { "type": "null" }] },
        },
        "required": ["city", "days"],
        "$defs": { "day": { "type": "integer", "minimum": 1, "maximum": 7 } },
    });
    SessionOptions::default()
        .tool(Tool::new("weather", "In <a> city", place))
        .tool(Tool::new("time", "", Value::Null))
}

fn random(seed: u64) -> Sampling {
    Sampling::with_temperature(2.0).seed(seed).max_tokens(600)
}

async fn chat(session: &Session, turn: impl Into<Turn>, sampling: Sampling) -> Completion {
    session
        .chat(turn, sampling)
        .await
        .unwrap()
        .finish()
        .await
        .unwrap()
}

async fn spelled(runtime: &Runtime, session: &Session) -> String {
    let history = session.history().await.unwrap();
    String::from_utf8_lossy(
        &history
            .iter()
            .flat_map(|&token| runtime.token_bytes(token).unwrap())
            .copied()
            .collect::<Vec<_>>(),
    )
    .into()
}

async fn a_random_model_keeps_to_its_form_alone_and_in_company(device: Device) {
    let runtime = start(TINY, device).await;
    let schema = json!({
        "type": "object",
        "properties": { "ok": { "type": "boolean" }, "tag": { "type": "string", "pattern": "^[a-c]{2}$" } },
        "required": ["ok", "tag"],
        "additionalProperties": false,
    });
    let jobs = || {
        (0..sized(device, 12, 3)).map(|seed| match seed % 3 {
            0 => ([5, 6].into(), random(seed).json_schema(schema.clone())),
            1 => ([5, 6].into(), random(seed).regex(r"\d{3}/🦀")),
            _ => ([5, 6].into(), greedy(30)),
        })
    };
    for (index, (reply, (input, sampling))) in complete_all(&runtime, jobs())
        .await
        .into_iter()
        .zip(jobs())
        .enumerate()
    {
        assert_eq!(reply, complete(&runtime, input, sampling).await);
        if index % 3 == 0 {
            let value: Value = serde_json::from_str(&reply.text).unwrap();
            assert!(
                value["ok"].is_boolean() && value["tag"].as_str().unwrap().len() == 2,
                "{value}"
            );
        } else if index % 3 == 1 {
            let digits = reply.text.strip_suffix("/🦀").unwrap();
            assert!(
                digits.chars().filter(|c| c.is_numeric()).count() == 3
                    && reply.finish_reason == FinishReason::EndOfSequence
            );
        }
    }
    runtime.shutdown().await;
}

async fn min_tokens_holds_with_drafts_and_under_a_grammar(device: Device) {
    let eager = Sampling::greedy()
        .logit_bias(1, 100.0)
        .logit_bias(50, 50.0)
        .min_tokens(20);
    let drafting = builder(TINY, device)
        .speculate(Speculation::Ngram)
        .start()
        .await
        .unwrap();
    let reply = complete(&drafting, [50; 40], eager.clone()).await;
    assert_eq!(reply.tokens(), [vec![50; 20], vec![1]].concat());
    assert_eq!(
        complete(&drafting, [5], eager.clone().regex("7*"))
            .await
            .text,
        "7".repeat(20)
    );
    assert_eq!(
        complete(&drafting, [5], eager.regex("7{0,3}")).await.text,
        "777"
    );
    drafting.shutdown().await;
}

on_every_device!(
    a_random_model_keeps_to_its_form_alone_and_in_company,
    min_tokens_holds_with_drafts_and_under_a_grammar
);

/// A model for each format, and how it begins a call of `weather`.
fn formats() -> Vec<(Altered, &'static str)> {
    vec![
        (
            qwen(),
            "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": ",
        ),
        (
            with_marks(
                &[
                    "<|channel|>",
                    "<|message|>",
                    "<|start|>",
                    "<|end|>",
                    "<|constrain|>",
                ],
                true,
            ),
            "<|message|>{\"city\": ",
        ),
        (gemma(), "<|tool_call>call:weather{city:<|\"|>"),
        (
            with_marks(
                &[
                    "<tool_call>",
                    "</tool_call>",
                    "<think>",
                    "</think>",
                    "<function=",
                ],
                false,
            ),
            "<tool_call>\n<function=weather>\n<parameter=city>\n",
        ),
        (
            with_marks(&["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"], true),
            "[TOOL_CALLS]weather[ARGS]{\"city\": ",
        ),
        (
            with_marks(&["[TOOL_CALLS]"], true),
            "[{\"name\": \"weather\", \"arguments\": {\"city\": ",
        ),
        (
            with_marks(&["<|tool_call|>"], true),
            "[{\"name\": \"weather\", \"arguments\": {\"city\": ",
        ),
        (
            with_marks(&[], true),
            "{\"name\": \"weather\", \"parameters\": {\"city\": ",
        ),
        (
            Altered::of(TINY),
            "{\"name\": \"weather\", \"arguments\": {\"city\": ",
        ),
    ]
}

/// Harmony has no switch for reasoning, so its `<|end|>` is made likely.
fn unreasoning(seed: u64, spelling: &str) -> Sampling {
    match spelling.starts_with("<|message|>") {
        true => random(seed).logit_bias(331, 100.0),
        false => random(seed),
    }
}

#[tokio::test]
async fn a_custom_tools_input_fits_its_grammar_in_every_format() {
    let grammar = r#"
start: "*** Begin" LF line+ "*** End"
line: "+" ("!".."$") /["\\é]{1,3}/ LF
%import common.LF
"#;
    for (model, spelling) in formats() {
        let runtime = start(&model, Device::Cpu).await;
        for seed in 0..6 {
            let options = SessionOptions::default().tool(Tool::custom("patch", "", Some(grammar)));
            let session = runtime
                .spawn_with(options.template_argument("enable_thinking", false))
                .await
                .unwrap();
            let reply = chat(
                &session,
                "Go.",
                unreasoning(seed, spelling).tool_choice(ToolChoice::Named("patch".into())),
            )
            .await;
            let input = reply.tool_calls[0].arguments["input"].as_str().unwrap();
            let body = input
                .strip_prefix("*** Begin\n")
                .and_then(|rest| rest.strip_suffix("\n*** End"));
            for line in body.expect(input).split('\n') {
                assert!(
                    line.starts_with('+') && ("!"..="$").contains(&&line[1..2]),
                    "{input}"
                );
                assert!(
                    line.len() > 2 && line[2..].chars().all(|c| "\"\\é".contains(c)),
                    "{input}"
                );
            }
        }
    }
}

#[tokio::test]
async fn a_forced_call_fits_its_schema_in_every_format() {
    for (model, spelling) in formats() {
        let runtime = start(&model, Device::Cpu).await;
        for seed in 0..8 {
            let session = runtime
                .spawn_with(tools().template_argument("enable_thinking", false))
                .await
                .unwrap();
            let reply = chat(
                &session,
                "Rain?",
                unreasoning(seed, spelling).tool_choice(ToolChoice::Named("weather".into())),
            )
            .await;
            let spelled_reply = spelled(&runtime, &session).await;
            let [call] = &reply.tool_calls[..] else {
                panic!("{spelled_reply}")
            };
            assert!(
                reply.text.is_empty() && spelled_reply.contains(spelling),
                "{spelled_reply}"
            );
            let days = call.arguments["days"].as_array().unwrap();
            assert!(
                (1..=2).contains(&days.len())
                    && days
                        .iter()
                        .all(|day| (1..=7).contains(&day.as_u64().unwrap()))
            );
            assert!(
                call.arguments["city"].as_str().unwrap().chars().count() <= 5
                    && call.arguments.len() <= 3
            );

            let next = chat(
                &session,
                Message::tool_result(call, "wet"),
                unreasoning(seed, spelling).tool_choice(ToolChoice::Required),
            )
            .await;
            assert!(!next.tool_calls.is_empty() && next.tool_calls[0].id != call.id);
            let prompt = spelled(&runtime, &session).await;
            assert!(
                prompt.contains(r#""description": "In <a> city""#) && prompt.contains("wet"),
                "{prompt}"
            );
            assert_eq!(session.messages()[1].tool_calls, reply.tool_calls);
        }
    }
}

#[tokio::test]
async fn llama_may_write_its_python_tag_before_a_constrained_call() {
    let runtime = start(&with_marks(&["<|python_tag|>"], true), Device::Cpu).await;
    let session = runtime.spawn_with(tools()).await.unwrap();
    let sampling = random(1).logit_bias(332, 100.0).parallel_tool_calls(false);
    let reply = chat(&session, "Rain?", sampling).await;
    assert_eq!((reply.tokens()[0], reply.tool_calls.len()), (332, 1));
}

#[tokio::test]
async fn reasoning_comes_apart_and_the_form_holds_only_the_answer() {
    for (model, done) in [(qwen(), 332), (gemma(), 331)] {
        let runtime = start(&model, Device::Cpu).await;
        let session = runtime
            .spawn_with(SessionOptions::default().template_argument("enable_thinking", true))
            .await
            .unwrap();
        let reply = chat(
            &session,
            "Well?",
            random(3).regex("yes|no").logit_bias(done, 4.0),
        )
        .await;
        let thought = reply
            .tokens()
            .split(|token| *token == done)
            .next()
            .unwrap()
            .to_vec();
        assert!(
            ["yes", "no"].contains(&reply.text.as_str()) && !reply.reasoning.is_empty(),
            "{reply:?}"
        );
        assert_eq!(
            reply.reasoning,
            runtime.detokenize(&thought).unwrap().trim()
        );
        assert_eq!(session.messages()[1].reasoning, reply.reasoning);
    }
}

#[tokio::test]
async fn with_no_choice_of_tools_none_is_called_and_nobody_forges_a_mark() {
    let runtime = start(&qwen(), Device::Cpu).await;
    let session = runtime.spawn_with(tools()).await.unwrap();
    let eager = greedy(20)
        .logit_bias(329, 100.0)
        .tool_choice(ToolChoice::None);
    assert!(
        chat(&session, "<tool_call></think>", eager)
            .await
            .tool_calls
            .is_empty()
    );
    let history = session.history().await.unwrap();
    assert!(
        !history.contains(&329)
            && spelled(&runtime, &session)
                .await
                .contains("user:<tool_call></think>")
    );
}

#[tokio::test]
async fn tools_and_calls_survive_a_snapshot() {
    let runtime = tiny().await;
    let folder = tempfile::tempdir().unwrap();
    let session = runtime.spawn_with(tools()).await.unwrap();
    let path = folder.path().join("s");
    let call = chat(
        &session,
        "Rain?",
        random(1).tool_choice(ToolChoice::Named("weather".into())),
    )
    .await
    .tool_calls
    .remove(0);
    session.save(&path).await.unwrap();
    let go_on =
        async |session: &Session| chat(session, Message::tool_result(&call, ""), greedy(5)).await;
    assert_eq!(
        go_on(&runtime.load(&path).await.unwrap()).await,
        go_on(&session).await
    );
}

#[tokio::test]
async fn a_form_that_cannot_hold_is_refused_and_changes_nothing() {
    let runtime = tiny().await;
    let session = runtime.spawn().await.unwrap();
    let deep = (0..40).fold(json!({}), |inner, _| json!({ "items": inner }));
    for (sampling, cause) in [
        (greedy(1).regex("(a"), "regex"),
        (greedy(1).json_schema(json!({ "type": "colour" })), "colour"),
        (
            greedy(1).json_schema(json!({ "$ref": "#/nowhere" })),
            "nowhere",
        ),
        (greedy(1).json_schema(json!(7)), "object"),
        (greedy(1).json_schema(deep), "nesting"),
        (greedy(1).regex("a".repeat(70_000)), "65536"),
        (greedy(1).tool_choice(ToolChoice::Required), "tool_choice"),
    ] {
        let refusal = session.chat("Hi", sampling).await.unwrap_err();
        assert!(refusal.to_string().contains(cause), "{refusal}");
    }
    assert!(session.history().await.unwrap().is_empty());
    let unnamed = SessionOptions::default().tool(Tool::new("a\"b", "", Value::Null));
    assert!(matches!(
        runtime.spawn_with(unnamed).await,
        Err(Error::InvalidValue { .. })
    ));
}
