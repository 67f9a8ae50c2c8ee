//! Tools with the functions that run them, and the loop that answers a model's calls.

use std::fmt::Display;
use std::pin::Pin;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Completion, Error, Message, Sampling, Session, Tool, ToolCall, ToolChoice, Turn};

const DEFAULT_MAX_ROUNDS: usize = 16;

type Running = Pin<Box<dyn Future<Output = Result<String, String>> + Send>>;
type Function = Arc<dyn Fn(&ToolCall) -> Running + Send + Sync>;

/// Typed tools and their functions, for [`Session::chat_with_tools`].
///
/// ```
/// use actorlm::{Sampling, Toolbox};
///
/// #[derive(serde::Deserialize, schemars::JsonSchema)]
/// struct Place {
///     /// The city's English name.
///     city: String,
/// }
///
/// # #[tokio::main] async fn main() -> Result<(), actorlm::Error> {
/// # let runtime = actorlm::Runtime::builder("tests/fixtures/tiny-bf16").start().await?;
/// let toolbox = Toolbox::default().tool("weather", "Today's weather.", async |place: Place| {
///     match place.city.as_str() {
///         "Oslo" => Ok(-3),
///         _ => Err("there is no station there"),
///     }
/// });
/// let session = runtime.spawn().await?;
/// let answer = session.chat_with_tools("Is it cold in Oslo?", &toolbox, Sampling::greedy().max_tokens(40)).await?;
/// println!("{}", answer.text);
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Toolbox {
    tools: Vec<(Tool, Function)>,
    max_rounds: usize,
}

impl Default for Toolbox {
    fn default() -> Self {
        Self {
            tools: Vec::new(),
            max_rounds: DEFAULT_MAX_ROUNDS,
        }
    }
}

impl Toolbox {
    /// Adds a tool, whose schema is that of [`Tool::of`]. The model reads a string result as it is, any other as JSON, and an error as its message.
    pub fn tool<Arguments, Outcome, T, E>(
        mut self,
        name: impl Into<String>,
        description: impl Into<String>,
        function: impl Fn(Arguments) -> Outcome + Send + Sync + 'static,
    ) -> Self
    where
        Arguments: JsonSchema + DeserializeOwned,
        Outcome: Future<Output = Result<T, E>> + Send + 'static,
        T: Serialize,
        E: Display,
    {
        let run = move |call: &ToolCall| -> Running {
            let outcome = call
                .parse()
                .map(&function)
                .map_err(|failure| failure.to_string());
            Box::pin(async move {
                let result = outcome?.await.map_err(|failure| failure.to_string())?;
                Ok(
                    match serde_json::to_value(result).map_err(|failure| failure.to_string())? {
                        Value::String(text) => text,
                        other => other.to_string(),
                    },
                )
            })
        };
        self.tools
            .push((Tool::of::<Arguments>(name, description), Arc::new(run)));
        self
    }

    /// How many times one turn's calls are answered, at most; by default 16.
    pub fn max_rounds(self, max_rounds: usize) -> Self {
        Self { max_rounds, ..self }
    }

    /// The tools as the model sees them.
    pub fn tools(&self) -> Vec<Tool> {
        self.tools.iter().map(|(tool, _)| tool.clone()).collect()
    }

    /// Runs a call, and gives the message that answers it.
    pub async fn answer(&self, call: &ToolCall) -> Message {
        let outcome = match self.tools.iter().find(|(tool, _)| tool.name == call.name) {
            Some((_, function)) => function(call).await,
            None => Err("there is no such tool".into()),
        };
        Message::tool_result(
            call,
            outcome.unwrap_or_else(|cause| format!("Error: {cause}")),
        )
    }
}

impl std::fmt::Debug for Toolbox {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list()
            .entries(self.tools.iter().map(|(tool, _)| &tool.name))
            .finish()
    }
}

impl Session {
    /// Makes the toolbox's tools the session's, takes a turn, and answers the model's calls one by one until it replies without any.
    ///
    /// Each round is a turn of its own, so those before a failure stay. A tool choice that forces a call holds for the first round only.
    pub async fn chat_with_tools(
        &self,
        turn: impl Into<Turn>,
        toolbox: &Toolbox,
        mut sampling: Sampling,
    ) -> Result<Completion, Error> {
        if self.tools() != toolbox.tools() {
            self.set_tools(toolbox.tools()).await?;
        }
        let mut reply = self.chat(turn, sampling.clone()).await?.finish().await?;
        sampling = sampling.tool_choice(ToolChoice::Auto);
        for _ in 0..toolbox.max_rounds {
            if reply.tool_calls.is_empty() {
                break;
            }
            let mut results = Vec::new();
            for call in &reply.tool_calls {
                results.push(toolbox.answer(call).await);
            }
            reply = self.chat(results, sampling.clone()).await?.finish().await?;
        }
        match reply.tool_calls.is_empty() {
            true => Ok(reply),
            false => Err(Error::TooManyRounds {
                limit: toolbox.max_rounds,
            }),
        }
    }
}
