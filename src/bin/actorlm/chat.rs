//! `actorlm chat`: one answer, or a conversation at the terminal.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use actorlm::{
    Error, FinishReason, Image, Message, ModelFlags, Overflow, Runtime, Sampling, Session,
    SessionOptions,
};
use rustyline::error::ReadlineError;

use crate::chat_commands::Command;
use crate::{Failure, with_runtime};

/// Keeps a small model that repeats itself from filling the context.
const DEFAULT_MAX_TOKENS: usize = 1024;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Flags {
    /// What to ask; without it, each line of standard input is a turn
    prompt: Option<String>,
    /// A PNG, JPEG, WebP or GIF file to show with the first turn; may be given several times
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// The system prompt of a new conversation
    #[arg(long, value_name = "TEXT", conflicts_with = "load")]
    system: Option<String>,
    /// Go on from a saved conversation
    #[arg(long, value_name = "FILE")]
    load: Option<PathBuf>,
    /// Save the conversation, with its KV, after each answer
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Keep the conversation in this folder, and go on with it if it is there
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The conversation's name in the state folder
    #[arg(long, default_value = "chat", requires = "state_dir")]
    label: String,
    /// If the saved conversation or the state folder is of another model, move it to this one
    #[arg(long)]
    migrate: bool,
    /// What to do when the conversation outgrows the context: error, truncate or compact. A stored conversation remembers it
    #[arg(long, value_name = "POLICY")]
    overflow: Option<Overflow>,
    /// The longest answer; by default 1024, or no limit for a model that reasons
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Do not take the defaults of the next five flags from the model's generation_config.json
    #[arg(long)]
    no_generation_config: bool,
    /// 0 always takes the best token
    #[arg(long)]
    temperature: Option<f32>,
    /// Sample from this many of the best tokens; 0 means all
    #[arg(long)]
    top_k: Option<u32>,
    /// Sample from the best tokens that make up this probability
    #[arg(long)]
    top_p: Option<f32>,
    /// Sample from tokens at least this share as likely as the best
    #[arg(long)]
    min_p: Option<f32>,
    /// Above 1, discourage tokens that the conversation already has
    #[arg(long)]
    repetition_penalty: Option<f32>,
    /// Discourage tokens that the answer already has
    #[arg(long, default_value_t = 0.0)]
    presence_penalty: f32,
    /// Discourage tokens by how often the answer has them
    #[arg(long, default_value_t = 0.0)]
    frequency_penalty: f32,
    /// Fix the random numbers
    #[arg(long)]
    seed: Option<u64>,
    /// End an answer at this text; may be given several times
    #[arg(long, value_name = "TEXT")]
    stop: Vec<String>,
    /// Hold each answer to this JSON schema, such as '{"type": "object"}'
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<serde_json::Value>(text))]
    json_schema: Option<serde_json::Value>,
    /// Hold each answer to this regular expression
    #[arg(long, value_name = "REGEX", conflicts_with = "json_schema")]
    regex: Option<String>,
    /// Hold each answer to this grammar, in GBNF or Lark
    #[arg(long, value_name = "TEXT", conflicts_with_all = ["json_schema", "regex"])]
    grammar: Option<String>,
    #[command(flatten)]
    model: ModelFlags,
}

impl Flags {
    /// `sampling` with what the flags set.
    fn apply_to(&self, mut sampling: Sampling) -> Sampling {
        // Each flag has the name of the method that sets it.
        macro_rules! set {
            ($($name:ident),+) => {$(
                for value in self.$name.iter().cloned() {
                    sampling = sampling.$name(value);
                }
            )+};
        }
        set!(
            max_tokens,
            temperature,
            top_k,
            top_p,
            min_p,
            repetition_penalty,
            seed,
            stop,
            json_schema,
            regex,
            grammar
        );
        sampling
            .presence_penalty(self.presence_penalty)
            .frequency_penalty(self.frequency_penalty)
    }

    fn sampling(&self, runtime: &Runtime) -> Sampling {
        let mut defaults = Sampling::greedy();
        if !self.no_generation_config {
            defaults = runtime.recommended_sampling(defaults);
        }
        if !runtime.can_reason() {
            defaults = defaults.max_tokens(DEFAULT_MAX_TOKENS);
        }
        self.apply_to(defaults)
    }

    async fn session(&self, runtime: &Runtime) -> Result<Session, Error> {
        if let Some(path) = &self.load {
            return match self.migrate {
                true => runtime.load_migrating(path, Some(&self.label)).await,
                false => runtime.load_as(path, &self.label).await,
            };
        }
        let Ok(session) = runtime.session(&self.label).await else {
            let options = SessionOptions::default().label(&self.label);
            return runtime
                .spawn_with(self.system.iter().fold(options, SessionOptions::system))
                .await;
        };
        let first = session.messages().into_iter().next();
        if self
            .system
            .as_ref()
            .is_some_and(|system| first != Some(Message::system(system)))
        {
            eprintln!(
                "warning: the stored conversation keeps its own system prompt; use another --label for a new one"
            );
        }
        Ok(session)
    }

    async fn save(&self, session: &Session) -> Result<(), Error> {
        match &self.save {
            Some(path) => session.save(path).await,
            None => Ok(()),
        }
    }
}

pub async fn run(flags: Flags) -> Result<(), Failure> {
    flags.apply_to(Sampling::greedy()).check()?;
    if flags
        .prompt
        .as_ref()
        .is_some_and(|prompt| prompt.trim().is_empty() && flags.image.is_empty())
    {
        return Err(Error::EmptyPrompt.into());
    }
    let images = flags
        .image
        .iter()
        .map(Image::open)
        .collect::<Result<Vec<_>, _>>()?;
    let builder = flags.state_dir.iter().fold(
        flags.model.builder().migrate_state(flags.migrate),
        |builder, folder| builder.state_dir(folder),
    );
    with_runtime(builder, async |runtime| {
        let sampling = flags.sampling(runtime);
        let session = flags.session(runtime).await?;
        if let Some(policy) = flags.overflow {
            session.set_overflow(policy).await?;
        }
        let Some(prompt) = &flags.prompt else {
            return converse(&session, &sampling, &flags, images).await;
        };
        answer(&session, prompt, images, &sampling).await?;
        Ok(flags.save(&session).await?)
    })
    .await
}

fn show(out: &mut (impl Write + IsTerminal), text: &str) -> io::Result<()> {
    // The model's words must not become commands to the terminal.
    let is_safe = |c: &char| !c.is_control() || "\n\t".contains(*c) || !out.is_terminal();
    let text: String = text.chars().filter(is_safe).collect();
    out.write_all(text.as_bytes())?;
    out.flush()
}

async fn answer(
    session: &Session,
    prompt: &str,
    images: Vec<Image>,
    sampling: &Sampling,
) -> Result<(), Failure> {
    let message = images
        .into_iter()
        .fold(Message::user(prompt), Message::with_image);
    let mut reply = session.chat(message, sampling.clone()).await?;
    let mut out = io::stdout();
    let mut finish_reason = None;
    while let Some(piece) = reply.next().await {
        let piece = piece?;
        show(&mut io::stderr(), &piece.reasoning)?;
        show(&mut out, &piece.text)?;
        finish_reason = piece.finish_reason;
    }
    writeln!(out)?;
    if finish_reason == Some(FinishReason::Length) {
        eprintln!("(cut short by --max-tokens, --max-context or --kv-budget)");
    }
    Ok(())
}

/// `images` are those for the next turn.
async fn converse(
    session: &Session,
    sampling: &Sampling,
    flags: &Flags,
    mut images: Vec<Image>,
) -> Result<(), Failure> {
    let config = rustyline::Config::builder().auto_add_history(true).build();
    let mut editor = rustyline::DefaultEditor::with_config(config)?;
    let interactive = io::stdin().is_terminal();
    if interactive {
        eprintln!("Ctrl-C stops an answer. Ctrl-D leaves. /help lists the commands.");
    }
    loop {
        let line = match tokio::task::block_in_place(|| {
            editor.readline(if interactive { "> " } else { "" })
        }) {
            Ok(line) if line.trim().is_empty() => continue,
            Ok(line) => line,
            Err(ReadlineError::Eof | ReadlineError::Interrupted) => return Ok(()),
            Err(failure) => return Err(failure.into()),
        };
        let command = Command::parse(&line);
        if command == Some(Command::Exit) {
            return Ok(());
        }
        let act = async {
            match command {
                Some(command) => {
                    command
                        .run(session, flags.save.as_deref(), &mut images)
                        .await
                }
                None => answer(session, &line, std::mem::take(&mut images), sampling).await,
            }
        };
        if !interactive {
            act.await?;
            flags.save(session).await?;
            continue;
        }
        tokio::select! {
            outcome = act => {
                // A refused turn has changed nothing, so the conversation can go on.
                outcome.unwrap_or_else(|failure| eprintln!("error: {failure}"));
            }
            _ = tokio::signal::ctrl_c() => eprintln!(),
        }
        flags
            .save(session)
            .await
            .unwrap_or_else(|failure| eprintln!("error: {failure}"));
    }
}
