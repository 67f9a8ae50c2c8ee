//! Rewrites the keywords of a JSON schema that llguidance would refuse, misread or take too long over.

use regex_syntax::ast::{self, AssertionKind, Ast};
use serde_json::{Map, Value};

use super::divisor::Divisor;

/// llguidance keeps a number's bounds in an `i64`.
const I64_RANGE: f64 = i64::MAX as f64;
/// Stands in for a bound beyond that. It is stricter, so a reply still fits the schema.
const WIDEST_BOUND: f64 = 1e18;
/// A `multipleOf` in a tool is enforced if it has up to this many remainders.
const MAX_TOOL_REMAINDERS: f64 = 1000.0;

/// Keywords whose value is a schema or a list of schemas, and those whose value maps names to schemas.
const SUBSCHEMAS: [&str; 7] = [
    "additionalItems",
    "additionalProperties",
    "allOf",
    "anyOf",
    "items",
    "oneOf",
    "prefixItems",
];
const NAMED_SUBSCHEMAS: [&str; 4] = ["$defs", "definitions", "patternProperties", "properties"];

/// A response format, or why one of its keywords cannot be enforced.
pub(super) fn for_response(schema: &Value) -> Result<Value, String> {
    let mut schema = schema.clone();
    let mut problems = Vec::new();
    rewrite(&mut schema, f64::INFINITY, &mut problems);
    problems.into_iter().next().map_or(Ok(schema), Err)
}

/// A tool's parameters, without the keywords that cannot be enforced.
pub(in crate::text) fn enforceable(schema: &Value) -> Value {
    let mut schema = schema.clone();
    rewrite(&mut schema, MAX_TOOL_REMAINDERS, &mut Vec::new());
    schema
}

/// The depth of a schema has been checked, which bounds the recursion.
fn rewrite(schema: &mut Value, max_remainders: f64, problems: &mut Vec<String>) {
    match schema {
        Value::Array(schemas) => {
            for schema in schemas {
                rewrite(schema, max_remainders, problems);
            }
        }
        Value::Object(keywords) => {
            rewrite_own(keywords, max_remainders, problems);
            for (key, value) in keywords {
                if SUBSCHEMAS.contains(&key.as_str()) {
                    rewrite(value, max_remainders, problems);
                } else if NAMED_SUBSCHEMAS.contains(&key.as_str())
                    && let Value::Object(schemas) = value
                {
                    for schema in schemas.values_mut() {
                        rewrite(schema, max_remainders, problems);
                    }
                }
            }
        }
        _ => {}
    }
}

/// Removes each keyword that cannot be enforced, and adds the reason to `problems`.
fn rewrite_own(keywords: &mut Map<String, Value>, max_remainders: f64, problems: &mut Vec<String>) {
    // OpenAPI's annotation, as pydantic writes it, would make llguidance expand a recursive union.
    keywords.shift_remove("discriminator");
    keywords.retain(|key, value| {
        let checked = match (key.as_str(), value.as_f64()) {
            ("minimum" | "exclusiveMinimum", Some(bound)) if bound <= -I64_RANGE => {
                *value = (-WIDEST_BOUND).into();
                Ok(())
            }
            ("maximum" | "exclusiveMaximum", Some(bound)) if bound >= I64_RANGE => {
                *value = WIDEST_BOUND.into();
                Ok(())
            }
            ("minimum" | "exclusiveMinimum" | "maximum" | "exclusiveMaximum", Some(bound))
                if bound.abs() >= I64_RANGE =>
            {
                Err("it allows no number that fits 64 bits".into())
            }
            ("multipleOf", Some(divisor)) if Divisor::of(divisor).digits > max_remainders => {
                Err("it is too large".into())
            }
            ("pattern", _) => value.as_str().map_or(Ok(()), |pattern| {
                check_regex(&llguidance::regex_to_lark(pattern, "dw"))
            }),
            _ => Ok(()),
        };
        if let Err(cause) = &checked {
            problems.push(format!("`{key}` cannot be enforced, as {cause}"));
        }
        checked.is_ok()
    });
}

/// Says what llguidance cannot compile in a regular expression.
pub(super) fn check_regex(pattern: &str) -> Result<(), String> {
    let parsed = ast::parse::Parser::new().parse(pattern);
    let ast = parsed.map_err(|error| {
        format!(
            "the regex is invalid at byte {}: {}",
            error.span().start.offset,
            error.kind()
        )
    })?;
    ast::visit(&ast, WordBoundaries)
}

struct WordBoundaries;

impl ast::Visitor for WordBoundaries {
    type Output = ();
    type Err = String;

    fn visit_pre(&mut self, node: &Ast) -> Result<(), String> {
        use AssertionKind::{EndLine, EndText, StartLine, StartText};
        match node {
            Ast::Assertion(assertion)
                if !matches!(assertion.kind, StartLine | EndLine | StartText | EndText) =>
            {
                Err("the regex has a word boundary, which is not supported".into())
            }
            _ => Ok(()),
        }
    }

    fn finish(self) -> Result<(), String> {
        Ok(())
    }
}
