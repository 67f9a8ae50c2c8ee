//! Counts the values in JSON text without building them. Two bytes of text can become a hundred on the
//! heap, so a request is counted before it is parsed.

use std::fmt;

use serde::Deserializer;
use serde::de::{DeserializeSeed, MapAccess, SeqAccess, Visitor};

use super::mending::mend;

/// Which values count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Counting {
    Nothing,
    /// For token ids, which take four bytes each.
    AllButNumbers,
    All,
    /// Also those inside a string that holds a tool call's arguments, as that is parsed in turn.
    WithToolArguments,
}

/// The values in `json`, as far as it can be parsed.
pub(crate) fn count_values(json: &[u8]) -> usize {
    let mut count = 0;
    let counter = Counter {
        count: &mut count,
        counting: Counting::All,
        may_be_arguments: false,
    };
    let _ = counter.deserialize(&mut serde_json::Deserializer::from_slice(json));
    count
}

/// The values in the fields of an object, each field counted as its name calls for.
pub(crate) fn count_fields(
    json: &str,
    counting: impl Fn(&str) -> Counting,
) -> serde_json::Result<usize> {
    let mut parser = serde_json::Deserializer::from_str(json);
    let count = parser.deserialize_map(FieldCounter(counting))?;
    parser.end().map(|()| count)
}

struct FieldCounter<F>(F);

impl<'de, F: Fn(&str) -> Counting> Visitor<'de> for FieldCounter<F> {
    type Value = usize;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<usize, A::Error> {
        let mut count = 0;
        while let Some(name) = fields.next_key::<String>()? {
            fields.next_value_seed(Counter {
                count: &mut count,
                counting: self.0(&name),
                may_be_arguments: false,
            })?;
        }
        Ok(count)
    }
}

struct Counter<'a> {
    count: &'a mut usize,
    counting: Counting,
    may_be_arguments: bool,
}

impl Counter<'_> {
    fn add_one<E>(&mut self) -> Result<(), E> {
        *self.count += usize::from(self.counting != Counting::Nothing);
        Ok(())
    }

    fn add_number<E>(mut self) -> Result<(), E> {
        match self.counting {
            Counting::AllButNumbers => Ok(()),
            _ => self.add_one(),
        }
    }

    fn child(&mut self, may_be_arguments: bool) -> Counter<'_> {
        Counter {
            count: self.count,
            counting: self.counting,
            may_be_arguments: may_be_arguments && self.counting == Counting::WithToolArguments,
        }
    }
}

impl<'de> DeserializeSeed<'de> for Counter<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Counter<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any JSON")
    }

    fn visit_unit<E>(mut self) -> Result<(), E> {
        self.add_one()
    }

    fn visit_bool<E>(mut self, _: bool) -> Result<(), E> {
        self.add_one()
    }

    fn visit_u64<E>(self, _: u64) -> Result<(), E> {
        self.add_number()
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        self.add_number()
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        self.add_number()
    }

    fn visit_str<E>(mut self, text: &str) -> Result<(), E> {
        if self.may_be_arguments {
            *self.count += count_values(&mend(text));
        }
        self.add_one()
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        // serde also reads a struct from a list of its fields, so any item may be the arguments.
        while items.next_element_seed(self.child(true))?.is_some() {}
        self.add_one()
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<(), A::Error> {
        while let Some(is_arguments) = fields.next_key_seed(IsArguments)? {
            fields.next_value_seed(self.child(is_arguments))?;
        }
        self.add_one()
    }
}

/// Reads a key without allocating.
struct IsArguments;

impl<'de> DeserializeSeed<'de> for IsArguments {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<bool, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl Visitor<'_> for IsArguments {
    type Value = bool;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_str<E>(self, key: &str) -> Result<bool, E> {
        Ok(key == "arguments")
    }
}
