//! Estimates the work to compile a JSON schema, before llguidance sees it.
//!
//! llguidance follows each `$ref` by recursion, with no limit on the depth. It also intersects the
//! keywords of one schema, which copies the definitions that they refer to and multiplies their
//! alternatives, so a few kilobytes can expand without bound. This walks a schema in the same way,
//! with the same resolver, but with numbers in place of the copies.

use std::collections::{HashMap, HashSet};

use referencing::{Draft, Registry, Resolver};
use serde_json::{Map, Value};

use super::divisor::Divisor;
use super::regex_cost::regex_cost;
use crate::chat::json::JsonSize;

/// The most levels of schemas, counting those that a `$ref` leads to.
const MAX_REF_DEPTH: usize = 1024;
const ROOT_URI: &str = "json-schema:///";
/// In nanoseconds, like the result.
const PER_NODE: f64 = 4e3;
const PER_TEXT_BYTE: f64 = 40.0;
/// For a bound on a length or a number, a `format` or a `pattern`, each of which becomes a regex.
const PER_BOUND: f64 = 30e3;
const PER_PATTERN: f64 = 500e3;
/// For each pair of an object's properties, and of the options of a `oneOf`.
const PER_PAIR: f64 = 50.0;
/// A `multipleOf` becomes an automaton with a state for each remainder, which llguidance searches with no limit.
const PER_REMAINDER: f64 = 20e3;

/// Keywords whose subschemas apply to the same value as the schema that has them.
const APPLICATORS: [&str; 6] = ["$ref", "allOf", "anyOf", "oneOf", "enum", "const"];
/// Keywords whose subschemas apply to any number of properties or items.
const WILDCARDS: [&str; 3] = ["additionalProperties", "items", "additionalItems"];
const ANNOTATIONS: [&str; 11] = [
    "$anchor",
    "$comment",
    "$defs",
    "$id",
    "$schema",
    "default",
    "definitions",
    "description",
    "examples",
    "id",
    "title",
];

/// The cost in nanoseconds, or why the schema is refused.
pub(super) fn schema_cost(schema: &Value) -> Result<f64, String> {
    let root = draft_of(schema, Draft::Draft202012).create_resource(schema.clone());
    let uri = root.id().unwrap_or(ROOT_URI).to_owned();
    let draft = root.draft();
    let registry = Registry::options().draft(draft).build([(&uri, root)]);
    let registry = registry.map_err(|cause| cause.to_string())?;
    let scope = Scope {
        resolver: registry
            .try_resolver(&uri)
            .map_err(|cause| cause.to_string())?,
        draft,
        depth: 0,
    };
    let mut walk = Walk::default();
    let root = walk.schema(schema, &scope, Inlining::None)?;
    Ok(root.cost + walk.definitions_cost)
}

fn draft_of(schema: &Value, default: Draft) -> Draft {
    default.detect(schema).unwrap_or(Draft::Draft202012)
}

/// Which references are replaced by copies of their definitions.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Inlining {
    None,
    /// Those that describe this very value.
    Shallow,
    /// Those of its properties and items too.
    Deep,
}

struct Scope<'r> {
    resolver: Resolver<'r>,
    draft: Draft,
    depth: usize,
}

/// What is known of a compiled schema.
#[derive(Clone)]
struct Estimate {
    cost: f64,
    /// Its alternatives, and the most that any schema inside it has.
    width: f64,
    nested_width: f64,
    /// The cost of the subschemas under [`WILDCARDS`], at any depth.
    wildcard_cost: f64,
    /// How many properties and items it names, at any depth.
    named: f64,
    /// The properties of the value itself.
    properties: HashSet<String>,
    /// The largest `multipleOf` in it, at any depth.
    divisor: Option<Divisor>,
}

impl Estimate {
    fn leaf(cost: f64) -> Self {
        Self {
            cost,
            width: 1.0,
            nested_width: 1.0,
            wildcard_cost: 0.0,
            named: 0.0,
            properties: HashSet::new(),
            divisor: None,
        }
    }

    /// Adds `copies` of a subschema.
    fn contain(&mut self, child: &Self, copies: f64) {
        self.cost += copies * child.cost;
        self.nested_width = self.nested_width.max(child.nested_width);
        self.wildcard_cost += child.wildcard_cost;
        self.named += child.named;
        self.divisor = Divisor::widest(self.divisor, child.divisor);
    }

    fn add_alternative(&mut self, option: Self) {
        self.contain(&option, 1.0);
        self.width += option.width;
        self.nested_width = self.nested_width.max(self.width);
        self.properties.extend(option.properties);
    }

    /// Each alternative of one side gets a copy of the other, and so does each name that falls under
    /// the other's wildcards.
    fn intersect(mut self, other: Self) -> Self {
        let meets_inside = self.wildcard_cost + other.wildcard_cost > 0.0
            || !self.properties.is_disjoint(&other.properties);
        let width = |side: &Self| {
            if meets_inside {
                side.nested_width
            } else {
                side.width
            }
        };
        self.cost = self.cost * width(&other)
            + other.cost * width(&self)
            + self.wildcard_cost * other.named
            + other.wildcard_cost * self.named;
        if let (Some(own), Some(others)) = (self.divisor, other.divisor) {
            let common = own.common_multiple(others);
            let pairs = width(&self) * width(&other) * (1.0 + self.named + other.named);
            self.cost += PER_REMAINDER * common.digits * pairs;
            self.divisor = Some(common);
        }
        self.divisor = self.divisor.or(other.divisor);
        let widest = self.nested_width.max(other.nested_width);
        self.nested_width = widest.max(width(&self) * width(&other));
        self.width *= other.width;
        self.wildcard_cost += other.wildcard_cost;
        self.named += other.named;
        self.properties.extend(other.properties);
        self
    }
}

#[derive(Default)]
struct Walk {
    /// `None` while the definition is being walked.
    definitions: HashMap<(String, Inlining), Option<Estimate>>,
    definitions_cost: f64,
}

impl Walk {
    fn schema(
        &mut self,
        schema: &Value,
        scope: &Scope<'_>,
        inlining: Inlining,
    ) -> Result<Estimate, String> {
        let Some(keywords) = schema.as_object() else {
            return Ok(Estimate::leaf(PER_NODE));
        };
        if scope.depth == MAX_REF_DEPTH {
            return Err(format!(
                "the schema is more than {MAX_REF_DEPTH} levels deep when each $ref is followed"
            ));
        }
        let draft = draft_of(schema, scope.draft);
        let resolver = scope
            .resolver
            .in_subresource(draft.create_resource_ref(schema));
        let scope = Scope {
            resolver: resolver.map_err(|cause| cause.to_string())?,
            draft,
            depth: scope.depth + 1,
        };

        let is_own =
            |key: &String| !APPLICATORS.contains(&&**key) && !ANNOTATIONS.contains(&&**key);
        let has_own = keywords.keys().any(is_own);
        let has_children = ["properties", "patternProperties", "prefixItems"]
            .iter()
            .chain(&WILDCARDS)
            .any(|key| keywords.contains_key(*key));
        let all_of = keywords
            .get("allOf")
            .and_then(Value::as_array)
            .map_or(0, Vec::len);
        let applicators = all_of
            + APPLICATORS
                .iter()
                .filter(|key| **key != "allOf" && keywords.contains_key(**key))
                .count();
        let inlining = inlining.max(if applicators + usize::from(has_children) > 1 {
            Inlining::Deep
        } else if applicators == 1 && has_own {
            Inlining::Shallow
        } else {
            Inlining::None
        });

        let mut parts = Vec::new();
        if has_own {
            parts.push(self.own_keywords(keywords, &scope, inlining)?);
        }
        for (key, value) in keywords {
            let list = value.as_array().map_or(&[][..], Vec::as_slice);
            match (key.as_str(), value) {
                ("$ref", Value::String(reference)) => {
                    parts.push(self.reference(reference, &scope, inlining)?)
                }
                ("const", _) => parts.push(constant(value)),
                ("enum", _) => parts.push(union(list.iter().map(constant))),
                ("allOf", _) => parts.extend(self.each(list, &scope, inlining)?),
                ("anyOf" | "oneOf", _) => {
                    let mut options = union(self.each(list, &scope, inlining)?);
                    if key == "oneOf" {
                        options.cost += PER_PAIR
                            * options.nested_width
                            * (options.nested_width + options.named);
                    }
                    parts.push(options);
                }
                _ => {}
            }
        }
        let whole = parts.into_iter().reduce(Estimate::intersect);
        Ok(whole.unwrap_or_else(|| Estimate::leaf(PER_NODE)))
    }

    fn each(
        &mut self,
        schemas: &[Value],
        scope: &Scope<'_>,
        inlining: Inlining,
    ) -> Result<Vec<Estimate>, String> {
        schemas
            .iter()
            .map(|schema| self.schema(schema, scope, inlining))
            .collect()
    }

    fn reference(
        &mut self,
        reference: &str,
        scope: &Scope<'_>,
        inlining: Inlining,
    ) -> Result<Estimate, String> {
        let resolver = &scope.resolver;
        let uri = resolver.resolve_against(&resolver.base_uri().borrow(), reference);
        let key = (
            uri.map_err(|cause| cause.to_string())?
                .normalize()
                .into_string(),
            inlining,
        );
        if !self.definitions.contains_key(&key) {
            self.definitions.insert(key.clone(), None);
            let target = resolver.lookup(&key.0).map_err(|cause| cause.to_string())?;
            let definition = self.schema(target.contents(), scope, inlining)?;
            self.definitions_cost += definition.cost;
            self.definitions.insert(key.clone(), Some(definition));
        }
        Ok(match &self.definitions[&key] {
            Some(definition) if inlining != Inlining::None => definition.clone(),
            _ => Estimate::leaf(PER_NODE),
        })
    }

    /// All keywords but the [`APPLICATORS`].
    fn own_keywords(
        &mut self,
        keywords: &Map<String, Value>,
        scope: &Scope<'_>,
        inlining: Inlining,
    ) -> Result<Estimate, String> {
        let inlining = if inlining == Inlining::Deep {
            inlining
        } else {
            Inlining::None
        };
        let list = |key| {
            keywords
                .get(key)
                .and_then(Value::as_array)
                .map_or(&[][..], Vec::as_slice)
        };
        let fields = |key| {
            keywords
                .get(key)
                .and_then(Value::as_object)
                .into_iter()
                .flatten()
        };
        let mut own = Estimate::leaf(PER_NODE);

        for (name, property) in fields("properties") {
            own.contain(&self.schema(property, scope, inlining)?, 1.0);
            own.properties.insert(name.clone());
        }
        let described = own.properties.len();
        own.properties.extend(
            list("required")
                .iter()
                .filter_map(Value::as_str)
                .map(String::from),
        );
        for item in self.each(list("prefixItems"), scope, inlining)? {
            own.contain(&item, 1.0);
            own.wildcard_cost += PER_NODE;
        }
        let names = own.properties.len() as f64;
        own.named += names + list("prefixItems").len() as f64;
        own.cost += own
            .properties
            .iter()
            .map(|name| PER_NODE + PER_TEXT_BYTE * name.len() as f64)
            .sum::<f64>();
        own.cost += PER_PAIR * names * names;
        if keywords.contains_key("minProperties") || keywords.contains_key("maxProperties") {
            // The object is compiled once for each optional property.
            own.cost += names * (PER_NODE * names + PER_PAIR * names * names);
        }

        // A wildcard is compiled again for each required property that has no schema of its own.
        let copies = 1.0 + names - described as f64;
        let patterns = fields("patternProperties").count() as f64;
        for (pattern, _) in fields("patternProperties") {
            own.cost += pattern_cost(pattern) * patterns;
        }
        let wildcards = WILDCARDS.iter().filter_map(|key| keywords.get(*key));
        let wildcards = wildcards.chain(fields("patternProperties").map(|(_, schema)| schema));
        for wildcard in wildcards.filter(|wildcard| wildcard.is_object()) {
            let wildcard = self.schema(wildcard, scope, inlining)?;
            own.contain(&wildcard, copies);
            own.wildcard_cost += wildcard.cost;
        }

        for (key, value) in keywords {
            own.cost += match (key.as_str(), value) {
                ("pattern", Value::String(pattern)) => pattern_cost(pattern),
                ("format", _) => PER_PATTERN,
                (_, Value::Number(number)) => number_cost(number),
                _ => 0.0,
            };
        }
        if let Some(value) = keywords.get("multipleOf").and_then(Value::as_f64) {
            let divisor = Divisor::of(value);
            own.cost += PER_REMAINDER * divisor.digits;
            own.divisor = Divisor::widest(own.divisor, Some(divisor));
        }
        // The keywords of a type are compiled each time that the type is listed.
        let types = list("type");
        let distinct = HashSet::<&Value>::from_iter(types).len();
        own.cost *= (1 + types.len() - distinct) as f64;
        Ok(own)
    }
}

fn pattern_cost(pattern: &str) -> f64 {
    PER_PATTERN + regex_cost(&llguidance::regex_to_lark(pattern, "dw"))
}

/// The regex for a range grows with the square of its bounds' digits.
fn number_cost(number: &serde_json::Number) -> f64 {
    let digits = number.as_f64().map_or(0, |number| number.to_string().len()) as f64;
    PER_BOUND + PER_NODE * digits * digits
}

fn constant(value: &Value) -> Estimate {
    let size = JsonSize::of(value);
    let mut estimate =
        Estimate::leaf(PER_NODE * size.values as f64 + PER_TEXT_BYTE * size.text_bytes as f64);
    if size.values > 1 {
        estimate.named = size.values as f64;
        estimate.cost += PER_PAIR * estimate.named * estimate.named;
    }
    estimate
}

fn union(options: impl IntoIterator<Item = Estimate>) -> Estimate {
    let mut union = Estimate {
        width: 0.0,
        ..Estimate::leaf(PER_NODE)
    };
    for option in options {
        union.add_alternative(option);
    }
    union.width = union.width.max(1.0);
    union
}
