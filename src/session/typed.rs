//! Replies and tool calls as Rust types, with their schemas from `schemars`.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Completion, Error, FinishReason, Sampling, Session, Tool, ToolCall, Turn};

/// Objects take no further fields. serde would pass over them, and a small model would go on inventing them.
fn schema_of<T: JsonSchema>() -> Value {
    let close = RecursiveTransform(|schema: &mut Schema| {
        let is_combined = ["oneOf", "anyOf", "allOf"]
            .iter()
            .any(|key| schema.get(*key).is_some());
        if schema.get("properties").is_some()
            && schema.get("additionalProperties").is_none()
            && !is_combined
        {
            schema.insert("additionalProperties".into(), false.into());
        }
    });
    let settings = SchemaSettings::draft2020_12().with(|settings| settings.meta_schema = None);
    settings
        .with_transform(close)
        .into_generator()
        .into_root_schema_for::<T>()
        .into()
}

impl Sampling {
    /// Holds the text to the JSON of a `T`, which [`Completion::parse`] then reads. The model is not shown the schema, so say in the prompt what is wanted.
    pub fn json_of<T: JsonSchema>(self) -> Self {
        self.lenient_json_schema(schema_of::<T>())
    }
}

impl Completion {
    /// Reads the text as JSON.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_json::from_str(&self.text).map_err(|cause| {
            Error::Parse(match self.finish_reason {
                FinishReason::Length => "it was cut short; raise max_tokens".into(),
                _ => cause.to_string(),
            })
        })
    }
}

impl Tool {
    /// A strict tool whose arguments are the fields of an `Arguments`, described by their doc comments.
    pub fn of<Arguments: JsonSchema>(
        name: impl Into<String>,
        description: impl Into<String>,
    ) -> Self {
        let mut schema = schema_of::<Arguments>();
        if let Some(keywords) = schema.as_object_mut() {
            keywords.shift_remove("title");
        }
        Self::new(name, description, crate::text::enforceable(&schema)).strict(true)
    }
}

impl ToolCall {
    /// Reads the arguments.
    pub fn parse<Arguments: DeserializeOwned>(&self) -> Result<Arguments, Error> {
        Arguments::deserialize(&self.arguments).map_err(|cause| Error::Parse(cause.to_string()))
    }
}

impl Session {
    /// A chat turn whose reply is a `T`. If it is cut short, the turn stays in the conversation, and [`undo`](Self::undo) takes it back.
    ///
    /// ```
    /// use actorlm::Sampling;
    ///
    /// #[derive(serde::Deserialize, schemars::JsonSchema)]
    /// struct Verdict {
    ///     is_spam: bool,
    /// }
    ///
    /// # #[tokio::main] async fn main() -> Result<(), actorlm::Error> {
    /// # let runtime = actorlm::Runtime::builder("tests/fixtures/tiny-bf16").start().await?;
    /// let session = runtime.spawn().await?;
    /// let verdict: Verdict = session.chat_as("Is this spam? WIN A PRIZE", Sampling::greedy()).await?;
    /// println!("{}", verdict.is_spam);
    /// # Ok(()) }
    /// ```
    pub async fn chat_as<T: JsonSchema + DeserializeOwned>(
        &self,
        turn: impl Into<Turn>,
        sampling: Sampling,
    ) -> Result<T, Error> {
        let sampling = sampling.json_of::<T>().tool_choice(crate::ToolChoice::None);
        self.chat(turn, sampling).await?.finish().await?.parse()
    }
}
