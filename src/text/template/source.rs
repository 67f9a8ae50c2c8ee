//! Finds a model's chat templates, and rewrites what minijinja cannot run or would run in quadratic time.

use std::path::Path;

use actorlm_backends::read_text;
use serde_json::{Map, Value};

use crate::Error;
use crate::text::read_optional;

const KEY: &str = "chat_template";

pub(in crate::text) struct Sources {
    pub default: String,
    pub tool_use: Option<String>,
}

impl Sources {
    /// `settings` is the model's `tokenizer_config.json`.
    pub fn read(folder: &Path, settings: &Map<String, Value>) -> Result<Self, Error> {
        let file = folder.join("chat_template.jinja");
        if file.exists() {
            return Ok(Self {
                default: read_text(&file)?,
                tool_use: None,
            });
        }
        // Older models with a vision tower keep the template with their processor.
        let of_processor = read_optional(&folder.join("chat_template.json"))?;
        let templates = settings
            .get(KEY)
            .filter(|value| !value.is_null())
            .or(of_processor.get(KEY));
        Self::from_setting(templates)
    }

    /// `templates` is one template, or a list of named ones.
    pub fn from_setting(templates: Option<&Value>) -> Result<Self, Error> {
        let named = |name: &str| {
            let entry = templates?
                .as_array()?
                .iter()
                .find(|entry| entry["name"] == name)?;
            entry["template"].as_str()
        };
        let default = templates
            .and_then(Value::as_str)
            .or(named("default"))
            .ok_or_else(|| {
                Error::Text(
                    "the model has no chat template; use its instruct version, or send raw text"
                        .into(),
                )
            })?;
        Ok(Self {
            default: default.into(),
            tool_use: named("tool_use").map(String::from),
        })
    }
}

/// A `{% .. %}` tag, and the text before it.
struct Tag<'a> {
    before: &'a str,
    /// With its delimiters.
    whole: &'a str,
    words: Vec<&'a str>,
}

impl Tag<'_> {
    fn keyword(&self) -> &str {
        self.words.first().copied().unwrap_or_default()
    }

    /// Whether nothing is printed between `previous` and this tag.
    fn directly_follows(&self, previous: &Self) -> bool {
        let is_trimmed = previous.whole.ends_with("-%}") || self.whole.starts_with("{%-");
        self.before.is_empty() || is_trimmed && self.before.trim().is_empty()
    }
}

/// The tags of a template, and the text after the last.
fn tags(mut source: &str) -> (Vec<Tag<'_>>, &str) {
    let mut tags = Vec::new();
    while let Some(start) = source.find("{%")
        && let Some(len) = source[start + 2..].find("%}")
    {
        let inside = &source[start + 2..][..len];
        let end = start + len + 4;
        tags.push(Tag {
            before: &source[..start],
            whole: &source[start..end],
            words: inside.trim_matches(['-', '+']).split_whitespace().collect(),
        });
        source = &source[end..];
    }
    (tags, source)
}

/// A template that gives the same text as `source` does in transformers.
pub(super) fn for_minijinja(source: &str) -> String {
    // Jinja reads every kind of line ending as a line feed.
    let source = source.replace("\r\n", "\n");
    let (tags, rest) = tags(&source);
    let mut rewritten = String::new();
    for (index, tag) in tags.iter().enumerate() {
        rewritten += tag.before;
        rewritten += &match tag.words[..] {
            // These mark the assistant's tokens for training, and print what they enclose.
            ["generation"] | ["endgeneration"] => tag.whole.replace("generation", "with"),
            // minijinja's slices are lazy, and take linear time to index.
            ["set", _, "=", "messages[1:]"] => tag.whole.replace("[1:]", "[1:] | list"),
            _ => tag.whole.into(),
        };
        if let Some(condition) =
            idle_condition(&tags[index..]).or_else(|| sought_flag(&tags[index..]))
        {
            rewritten += &format!("{{%- if {condition} -%}}{{%- break -%}}{{%- endif -%}}");
        }
    }
    rewritten + rest
}

/// Whether `flag` is a field of a namespace from outside the loop over `variable`.
fn is_outer_flag(flag: &str, variable: &str) -> bool {
    let is_name = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    flag.split_once('.').is_some_and(|(namespace, field)| {
        is_name(namespace) && is_name(field) && ![variable, "loop"].contains(&namespace)
    })
}

/// If `tags` begin with a loop that only sets a flag where an item meets a condition, as in gpt-oss's template, the test that it has been set.
fn sought_flag(tags: &[Tag<'_>]) -> Option<String> {
    let whole = tags.get(..5)?;
    let (["for", variable, "in", ..], ["set", flag, "=", "true"]) =
        (&whole[0].words[..], &whole[2].words[..])
    else {
        return None;
    };
    let is_search = whole
        .iter()
        .map(Tag::keyword)
        .eq(["for", "if", "set", "endif", "endfor"]);
    let prints_nothing = whole
        .windows(2)
        .all(|pair| pair[1].directly_follows(&pair[0]));
    (is_search && prints_nothing && is_outer_flag(flag, variable))
        .then(|| format!("{flag} is true"))
}

/// If `tags` begin with a loop that does nothing more once a flag is set, the test of that flag.
///
/// Gemma 4's template scans ahead from every message in such loops, as plain Jinja has no `break`.
fn idle_condition(tags: &[Tag<'_>]) -> Option<String> {
    let [start, guard, after_guard, ..] = tags else {
        return None;
    };
    let ["for", variable, "in", ..] = start.words[..] else {
        return None;
    };
    let (flag, is_negated) = match guard.words[..] {
        ["if", "not", flag] => (flag, true),
        ["if", flag] => (flag, false),
        _ => return None,
    };
    if !is_outer_flag(flag, variable) {
        return None;
    }

    let mut depth = 0;
    let mut has_other_branch = false;
    let guard_end = 1 + tags[1..].iter().position(|tag| {
        match tag.keyword() {
            "if" => depth += 1,
            "endif" => depth -= 1,
            "elif" | "else" if depth == 1 => has_other_branch = true,
            _ => {}
        }
        depth == 0
    })?;
    let end = tags.get(guard_end + 1)?;
    let is_whole_body = guard.directly_follows(start)
        && end.keyword() == "endfor"
        && end.directly_follows(&tags[guard_end]);
    let is_idle_when_set = match is_negated {
        true => !has_other_branch,
        false => {
            ["elif", "else"].contains(&after_guard.keyword()) && after_guard.directly_follows(guard)
        }
    };
    (is_whole_body && is_idle_when_set).then(|| flag.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loop_ends_early_only_if_the_rest_of_it_would_do_nothing() {
        for (body, ends_early) in [
            (
                "{% if not ns.done %}{% if i %}a{% else %}b{% endif %}{% endif %}",
                true,
            ),
            (" {%- if ns.done -%} {% elif i %}a{% endif -%} ", true),
            ("{% if not ns.done %}a{% else %}b{% endif %}", false),
            ("{% if ns.done %}a{% else %}b{% endif %}", false),
            ("{% if not ns.done %}a{% endif %}b", false),
            (" {% if not ns.done %}a{% endif %}", false),
            ("{% if i > 1 %}{% set ns.found = true %}{% endif %}", true),
            ("{% if i > 1 %}{% set ns.found = true %}a{% endif %}", false),
            ("{% if i > 1 %}{% set ns.found = i %}{% endif %}", false),
            ("{% if not i.done %}a{% endif %}", false),
            ("{% if not loop.first %}a{% endif %}", false),
        ] {
            let rewritten = for_minijinja(&format!("{{% for i in x %}}{body}{{% endfor %}}"));
            assert_eq!(rewritten.contains("break"), ends_early, "{body}");
        }
    }
}
