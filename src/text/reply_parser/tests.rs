use serde_json::json;

use super::*;
use crate::text::tool_calls::{FORMATS, Plain, harmony};

const HERMES: &str = "<tool_call></tool_call>";
const XML: &str = "<tool_call><function=</tool_call>";
const GEMMA: &str = "<|tool_call><|\"|><tool_call|>";
const MISTRAL: &str = "[TOOL_CALLS]";
const GRANITE: &str = "<|tool_call|>";
const LLAMA: &str = "ipython tool_calls";
const HARMONY: &str = "<|channel|><|message|>";
const PLAIN: &str = "";

fn settings(template: &str) -> ParserSettings {
    let schema = json!({
        "properties": {
            "text": { "type": "string" }, "count": { "type": "integer" }, "flag": { "type": "boolean" },
            "maybe": { "anyOf": [{ "$ref": "#/$defs/word" }, { "type": "null" }] },
        },
        "$defs": { "word": { "type": "string" } },
    });
    let format = FORMATS
        .iter()
        .copied()
        .find(|format| format.is_used_by(template));
    ParserSettings {
        format: format.unwrap_or(&Plain),
        tools: Counted::new(vec![
            Tool::new("get", "", schema),
            Tool::new("put", "", Value::Null),
        ]),
        callable: vec![0, 1],
        reasoning: Reasoning::Possible,
        names_channel: template == GEMMA,
        is_constrained: false,
        must_call: false,
    }
}

/// `⟦` and `⟧` stand for a call's delimiters, `¦` for a marker inside it, and `«` and `»` for reasoning's.
/// `▶`, `◆`, `◇`, `▸` and `■` are harmony's start, channel, constrain, message and end. A last `…` says that a limit ended the reply.
fn parse(settings: ParserSettings, sample: &str) -> ParsedDelta {
    let mut parser = ReplyParser::new(settings);
    let mut parts = ParsedDelta::default();
    let delimiters = [
        ('⟦', Delimiter::CallOpen),
        ('⟧', Delimiter::CallClose),
        ('¦', Delimiter::InCall("¦")),
        ('▶', Delimiter::OfChannel(harmony::START)),
        ('◆', Delimiter::OfChannel(harmony::CHANNEL)),
        ('◇', Delimiter::OfChannel(harmony::CONSTRAIN)),
        ('▸', Delimiter::OfChannel(harmony::MESSAGE)),
        ('■', Delimiter::OfChannel(harmony::END)),
        ('«', Delimiter::ReasoningOpen),
        ('»', Delimiter::ReasoningClose),
    ];
    for c in sample.trim_end_matches('…').chars() {
        match delimiters
            .iter()
            .find(|(sign, delimiter)| *sign == c && parser.expects(*delimiter))
        {
            Some((_, delimiter)) => parser.delimiter(*delimiter, &mut parts),
            None => parser.text(&c.to_string(), &mut parts),
        }
    }
    parser.finish(sample.ends_with('…'), &mut parts);
    parts
}

/// The text, the reasoning and the calls. What was streamed of each call must be its arguments.
fn split_with(settings: ParserSettings, sample: &str) -> Value {
    let parts = parse(settings, sample);
    let mut calls = Vec::new();
    let mut streamed = String::new();
    for update in parts.calls {
        match update {
            CallUpdate::Started(_) => streamed.clear(),
            CallUpdate::Arguments(json) => streamed += &json,
            CallUpdate::Finished(name, arguments) => {
                assert_eq!(
                    serde_json::from_str::<Value>(&streamed).unwrap(),
                    json!(arguments)
                );
                calls.push(json!([name, arguments]));
            }
        }
    }
    json!([parts.text, parts.reasoning, calls])
}

fn split(template: &str, sample: &str) -> Value {
    split_with(settings(template), sample)
}

#[test]
fn hermes_reasons_speaks_and_calls() {
    let sample = "«\nTwo steps.\n\nGo.\n»\n\nOn it.\n⟦\n{\"name\": \"get\", \"arguments\": {\"k\": \"}\"}}\n⟧\n⟦\n{\"name\": \"put\", \"arguments\": {}}\n⟧";
    let expected = json!(["On it.", "Two steps.\n\nGo.", [["get", { "k": "}" }], ["put", {}]]]);
    assert_eq!(split(HERMES, sample), expected);
    let opened = ParserSettings {
        reasoning: Reasoning::Open,
        ..settings(HERMES)
    };
    assert_eq!(split_with(opened, &sample['«'.len_utf8()..]), expected);
}

#[test]
fn gemma_has_a_syntax_of_its_own() {
    let sample = "«thought\nLook it up.\n»⟦call:get{deep:{list:[1,¦a:\"b\",{¦,null]},ok:true,x:-1.5}⟧⟦call:put{}⟧";
    let calls = json!([["get", { "deep": { "list": [1, "a:\"b\",{", null] }, "ok": true, "x": -1.5 }], ["put", {}]]);
    assert_eq!(split(GEMMA, sample), json!(["", "Look it up.", calls]));
}

#[test]
fn every_spelling_of_two_calls_gives_the_same() {
    let get = r#"{"name": "get", "arguments": {"text": "a\nb"}}"#;
    let put = r#"{"name": "put", "arguments": {}}"#;
    let xml = "<function=get>\n<parameter=text>\na\nb\n</parameter>\n</function>";
    for (template, sample) in [
        (LLAMA, r#"{"name": "get", "parameters": {"text": "a\nb"}}; {"name": "put", "parameters": {}}"#.into()),
        (PLAIN, format!(" {get}\n{put}\n")),
        (PLAIN, format!("```json\n[{get}, {put}]\n```")),
        (HERMES, format!("```\n{get}\n```\n```json\n{put}\n```")),
        (HERMES, "⟦{\"name\": \"get\", \"arguments\": {\"text\": \"a\nb\"}⟧⟦{\"name\": \"put\"}⟧".into()),
        (HERMES, r#"⟦{"arguments": {"text": "a\nb"}, "name": "get"}⟧⟦{"name": "put", "arguments": "{}"}"#.into()),
        (GRANITE, format!("⟦[{get}, {put}]")),
        (GRANITE, format!("<tool_call>[{get}, {put}]")),
        (MISTRAL, format!("⟦ [{get}, {}]", r#"{"name": "put", "arguments": {}, "id": "abcdefghi"}"#)),
        (MISTRAL, r#"⟦get¦{"text": "a\nb"}⟦put¦abcdefghi¦{}"#.into()),
        (MISTRAL, r#"⟦get[ARGS]{"text": "a\nb"}⟦put[ARGS]{}"#.into()),
        (XML, format!("⟦\n{xml}\n⟧\n⟦\n<function=put>\n⟧")),
        (XML, format!("{xml}\n⟧\n⟦{put}⟧")),
    ] {
        let expected = json!(["", "", [["get", { "text": "a\nb" }], ["put", {}]]]);
        assert_eq!(split(template, &sample), expected, "{sample}");
    }
}

#[test]
fn a_schema_gives_raw_parameters_their_types() {
    for (key, written, value) in [
        ("text", "7", json!("7")),
        ("text", " \"a\" </b>\n", json!(" \"a\" </b>\n")),
        ("text", "", json!("")),
        ("count", "7", json!(7)),
        ("count", "seven", json!("seven")),
        ("flag", "True", json!(true)),
        ("maybe", "None", json!(null)),
        ("maybe", "7", json!("7")),
        ("unknown", "[1]", json!([1])),
    ] {
        let sample =
            format!("⟦<function=get>\n<parameter={key}>\n{written}\n</parameter>\n</function>⟧");
        assert_eq!(split(XML, &sample)[2], json!([["get", { key: value }]]));
    }
}

#[test]
fn arguments_come_before_their_call_ends_and_half_a_call_is_no_text() {
    for (template, sample) in [
        (HERMES, r#"So ⟦{"name": "get", "arguments": {"text": "Os…"#),
        (
            PLAIN,
            "So\n```json\n{\"name\": \"get\", \"arguments\": {\"text\": \"Os…",
        ),
        (GEMMA, "So⟦call:get{text:¦Os…"),
        (MISTRAL, r#"So⟦get¦{"text": "Os…"#),
        (XML, "So⟦<function=get>\n<parameter=text>\nOs\n</para…"),
    ] {
        let updates = parse(settings(template), sample).calls.into_iter();
        let streamed: String = updates
            .map(|update| match update {
                CallUpdate::Started(text) | CallUpdate::Arguments(text) => text,
                CallUpdate::Finished(..) => panic!("{sample}"),
            })
            .collect();
        assert_eq!(streamed, r#"get{"text":"Os"#);
        assert_eq!(split(template, sample), json!(["So", "", []]));
    }
}

#[test]
fn a_call_may_interrupt_the_reasoning() {
    assert_eq!(
        split(HERMES, r#"«Hm.⟦{"name": "put"}⟧"#),
        json!(["", "Hm.", [["put", {}]]])
    );
    assert_eq!(
        split(HERMES, "«Use ⟦ here.»No."),
        json!(["No.", "Use  here.", []])
    );
}

#[test]
fn what_is_no_call_stays_text() {
    for sample in [
        r#" {"name": "Ann", "arguments": {}}"#,
        r#"{"name": "get", "age": 3}"#,
        r#"{"name": "get", "argu"#,
        "See {\"name\": \"get\", \"arguments\": {}} \n",
        "{}",
        "[1] A note.\n```python\nx = {}\n```\n<b>`c`</b>",
    ] {
        for template in [PLAIN, HERMES, XML, GRANITE] {
            assert_eq!(split(template, sample), json!([sample, "", []]));
        }
    }
    assert_eq!(split(HERMES, "So ⟦{oops⟧ on")[0], "So {oops on");
    let fenced = "```json\n{\"name\": \"put\"}\n```";
    let constrained = ParserSettings {
        is_constrained: true,
        ..settings(HERMES)
    };
    assert_eq!(split_with(constrained, fenced), json!([fenced, "", []]));
}

#[test]
fn harmony_sorts_messages_by_their_headers() {
    let call = json!([["get", { "count": 1 }]]);
    let cases = [
        (
            "◆analysis▸Easy.■▶assistant◆final▸Yes.",
            json!(["Yes.", "Easy.", []]),
        ),
        (
            "◆analysis▸One.■▶assistant◆analysis▸Two.◆final ◇json▸{}",
            json!(["{}", "One.\n\nTwo.", []]),
        ),
        (
            "◆commentary▸First.■▶assistant◆final▸Second.",
            json!(["First.\n\nSecond.", "", []]),
        ),
        (
            "◆analysis▸Ask.■▶assistant◆commentary to=functions.get ◇json▸{\"count\":1}",
            json!(["", "Ask.", call]),
        ),
        (
            "◆commentary▸Wait.■▶assistant to=functions.get◆commentary json▸ {\"count\": 1}\n",
            json!(["Wait.", "", call]),
        ),
        (
            "◆analysis to=functions.get code▸{\"count\":1}",
            json!(["", "", call]),
        ),
        (
            "◆analysis to=browser.search▸{\"query\":1}",
            json!(["", "{\"query\":1}", []]),
        ),
        ("◆commentary to=functions.other▸{}", json!(["{}", "", []])),
        (
            "◆commentary to=functions.get▸{oops}",
            json!(["get {oops}", "", []]),
        ),
        (
            "◆commentary to=functions.get▸{\"count\":…",
            json!(["", "", []]),
        ),
        ("◆analysis▸Hm.■▶assistant◆fin…", json!(["", "Hm.", []])),
        (" to=functions.g…", json!(["", "", []])),
        ("No header at all.", json!(["No header at all.", "", []])),
    ];
    for (sample, expected) in cases {
        assert_eq!(split(HARMONY, sample), expected, "{sample}");
    }
    let endless = "word ".repeat(1000);
    assert_eq!(split(HARMONY, &format!("◆{endless}"))[0], endless);
    let continued = ParserSettings {
        reasoning: Reasoning::Excluded,
        ..settings(HARMONY)
    };
    assert_eq!(
        split_with(continued, " goes on."),
        json!([" goes on.", "", []])
    );
}
