//! Rewrites the keywords of a JSON schema that llguidance would refuse, misread or take too long over.

use regex_syntax::ast::{self, AssertionKind, Ast};
use serde_json::{Map, Value, json};

use super::divisor::Divisor;

/// llguidance keeps a number's bounds in an `i64`.
const I64_RANGE: f64 = i64::MAX as f64;
/// Stands in for a bound beyond that. It is stricter, so a reply still fits the schema.
const WIDEST_BOUND: f64 = 1e18;
/// A `multipleOf` is enforced if it has up to this many remainders. More would take too long to compile.
const MAX_LENIENT_REMAINDERS: f64 = 1000.0;
const MAX_STRICT_REMAINDERS: f64 = 50_000.0;
const STRING_FORMATS: [&str; 11] = [
    "date",
    "date-time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "time",
    "unknown",
    "uri",
    "uuid",
];
const UNIMPLEMENTED: [&str; 16] = [
    "$dynamicRef",
    "$recursiveRef",
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "else",
    "if",
    "maxContains",
    "minContains",
    "not",
    "propertyNames",
    "then",
    "unevaluatedItems",
    "unevaluatedProperties",
    "uniqueItems",
];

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

/// The schema without the keywords that cannot be enforced.
pub(crate) fn enforceable(schema: &Value) -> Value {
    let mut schema = schema.clone();
    Rewriter {
        max_remainders: MAX_LENIENT_REMAINDERS,
        first_problem: None,
    }
    .rewrite(&mut schema, "#");
    schema
}

/// The schema, or which of its keywords cannot be enforced, where and why.
pub(super) fn enforced_whole(schema: &Value) -> Result<Value, String> {
    let mut schema = schema.clone();
    let mut rewriter = Rewriter {
        max_remainders: MAX_STRICT_REMAINDERS,
        first_problem: None,
    };
    rewriter.rewrite(&mut schema, "#");
    rewriter.first_problem.map_or(Ok(schema), Err)
}

struct Rewriter {
    max_remainders: f64,
    first_problem: Option<String>,
}

impl Rewriter {
    /// The depth of a schema has been checked, which bounds the recursion.
    fn rewrite(&mut self, schema: &mut Value, path: &str) {
        match schema {
            Value::Array(schemas) => {
                for (index, schema) in schemas.iter_mut().enumerate() {
                    self.rewrite(schema, &format!("{path}/{index}"));
                }
            }
            Value::Object(keywords) => {
                self.rewrite_own(keywords, path);
                for (key, value) in keywords {
                    if SUBSCHEMAS.contains(&key.as_str()) {
                        self.rewrite(value, &format!("{path}/{key}"));
                    } else if NAMED_SUBSCHEMAS.contains(&key.as_str())
                        && let Value::Object(schemas) = value
                    {
                        for (name, schema) in schemas {
                            self.rewrite(schema, &format!("{path}/{key}/{name:.40}"));
                        }
                    }
                }
            }
            _ => {}
        }
    }

    /// Removes each keyword that cannot be enforced, and notes the first.
    fn rewrite_own(&mut self, keywords: &mut Map<String, Value>, path: &str) {
        // OpenAPI's annotation, as pydantic writes it, would make llguidance expand a recursive union.
        keywords.shift_remove("discriminator");
        // These say nothing, and llguidance would refuse them.
        keywords.retain(|key, value| match key.as_str() {
            "uniqueItems" => *value != false,
            "propertyNames" => *value != json!({ "type": "string" }),
            _ => true,
        });
        let is_string = keywords.get("type").is_some_and(|kind| kind == "string");
        keywords.retain(|key, value| {
            let checked = self.check(key, value, is_string);
            if let Err(cause) = &checked {
                self.first_problem.get_or_insert_with(|| {
                    format!("`{key}` at {path} cannot be enforced, as {cause}")
                });
            }
            checked.is_ok()
        });
    }

    fn check(&self, key: &str, value: &mut Value, is_string: bool) -> Result<(), String> {
        match (key, value.as_f64()) {
            ("minimum" | "exclusiveMinimum", Some(bound)) if bound <= -I64_RANGE => {
                *value = (-WIDEST_BOUND).into()
            }
            ("maximum" | "exclusiveMaximum", Some(bound)) if bound >= I64_RANGE => {
                *value = WIDEST_BOUND.into()
            }
            ("minimum" | "exclusiveMinimum" | "maximum" | "exclusiveMaximum", Some(bound))
                if bound.abs() >= I64_RANGE =>
            {
                return Err("it allows no number that fits 64 bits".into());
            }
            ("multipleOf", Some(divisor)) if Divisor::of(divisor).digits > self.max_remainders => {
                return Err("it would take too long to compile".into());
            }
            ("pattern", _) if let Some(pattern) = value.as_str() => {
                check_regex(&llguidance::regex_to_lark(pattern, "dw"))?
            }
            ("format", _) if is_string && !STRING_FORMATS.iter().any(|format| value == format) => {
                return Err("its value is unknown".into());
            }
            _ if UNIMPLEMENTED.contains(&key) => return Err("no grammar can express it".into()),
            _ => {}
        }
        Ok(())
    }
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
