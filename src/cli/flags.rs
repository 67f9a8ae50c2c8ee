//! The flags and the terminal output that every command which loads a model shares.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::runtime::builder::DEFAULT_MAX_SESSIONS;
use crate::wire::size::parse_size;
use crate::{
    Device, Dispatch, KvDtype, KvWindow, Progress, Runtime, RuntimeBuilder, Speculation, Weights,
};

/// Which model to load, and how.
#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Model")]
pub struct ModelFlags {
    /// A folder, a GGUF file, or a Hugging Face Hub id, which may end in :QUANTISATION and in @REVISION
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    pub model: PathBuf,
    /// auto, cpu, cuda[:N] or wgpu
    #[arg(long, default_value = "auto")]
    #[allow(rustdoc::broken_intra_doc_links, reason = "this is help text")]
    device: Device,
    /// How steps reach the device; it changes speed and never a result
    #[arg(long, value_enum, default_value = "auto")]
    dispatch: DispatchFlag,
    /// Memory for all sessions' KV, such as 64MiB; by default 90% of the device's free memory, or 45% on wgpu
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub kv_budget: Option<u64>,
    /// How the matrices are held: auto (as stored), fp8, int8 or int4
    #[arg(long, value_name = "TYPE", default_value = "auto")]
    weights: Weights,
    /// How keys and values are stored: bf16, int8 or int4
    #[arg(long, value_name = "TYPE", default_value = "bf16")]
    pub kv_dtype: KvDtype,
    /// What sliding layers keep, such as 4+64: the first 4 tokens and the last 64. It changes the output
    #[arg(long, value_name = "SINK+WINDOW")]
    pub kv_window: Option<KvWindow>,
    /// Host memory for parked sessions' KV; by default a quarter of RAM
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub host_budget: Option<u64>,
    /// Host memory for all sessions' tokens and conversations; by default an eighth of RAM
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    history_budget: Option<u64>,
    /// Park a session that has been idle this long, such as 30s; by default 1m on a GPU with its own memory
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    park_after: Option<Duration>,
    /// Do not share KV between sessions that begin alike
    #[arg(long)]
    no_prefix_sharing: bool,
    /// Refuse images, and keep no memory for the model's vision tower
    #[arg(long)]
    no_vision: bool,
    /// The longest history; by default the model's context
    #[arg(long, value_name = "TOKENS", value_parser = Self::count())]
    pub max_context: Option<usize>,
    /// The most sessions in memory
    #[arg(long, value_name = "N", default_value_t = DEFAULT_MAX_SESSIONS, value_parser = Self::count())]
    pub max_sessions: usize,
    /// The most prompt tokens in one step, or half if it also decodes; by default 2048 on CUDA and 256 elsewhere
    #[arg(long, value_name = "TOKENS", value_parser = Self::count())]
    prefill_chunk: Option<usize>,
    /// The drafter for speculative decoding: off, ngram, mtp (the model's own draft layer), or the id or folder of a DFlash drafter, a Gemma 4 assistant or a smaller model. It never changes a result
    #[arg(long, value_name = "SOURCE", default_value = "off")]
    speculate: PathBuf,
    /// A fixed length, from 1 to 15, for the drafts of a DFlash drafter, an assistant or mtp; by default it follows what they gain and cost
    #[arg(long, value_name = "TOKENS")]
    draft_tokens: Option<usize>,
    /// CPU threads; by default one for each core
    #[arg(long, value_name = "N", value_parser = Self::count())]
    threads: Option<usize>,
}

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
enum DispatchFlag {
    Auto,
    Batched,
    Serial,
    Streams,
}

impl ModelFlags {
    /// Parses a flag that counts something, from 1 up.
    pub fn count() -> RangedU64ValueParser<usize> {
        RangedU64ValueParser::new().range(1..=1 << 24)
    }

    /// Parses a flag that gives a number of bytes, such as 64MiB.
    pub fn size(text: &str) -> Result<u64, String> {
        parse_size(text)
    }

    /// The settings that the flags give, with progress bars on standard error. It also tunes the
    /// process's allocator and has burn cache its kernels, which the library alone never does.
    pub fn builder(&self) -> RuntimeBuilder {
        actorlm_backends::return_large_blocks();
        actorlm_backends::cache_tower_kernels();
        let shown = Mutex::new(None);
        let mut builder = Runtime::builder(&self.model)
            .device(self.device)
            .kv_dtype(self.kv_dtype)
            .weights(self.weights)
            .speculate(match self.speculate.to_str() {
                Some("off") => Speculation::Off,
                Some("ngram") => Speculation::Ngram,
                Some("mtp") => Speculation::Mtp,
                _ => Speculation::Model(self.speculate.clone()),
            })
            .max_sessions(self.max_sessions)
            .prefix_sharing(!self.no_prefix_sharing)
            .vision(!self.no_vision)
            .on_progress(move |progress| {
                show(&mut shown.lock().expect("drawing does not panic"), progress)
            });
        builder.dispatch = match self.dispatch {
            DispatchFlag::Auto => None,
            DispatchFlag::Batched => Some(Dispatch::Batched),
            DispatchFlag::Serial => Some(Dispatch::Serial),
            DispatchFlag::Streams => Some(Dispatch::Streams),
        };
        builder.kv_budget = self.kv_budget;
        builder.max_context = self.max_context;
        builder.kv_window = self.kv_window;
        builder.history_budget = self.history_budget;
        builder.host_budget = self.host_budget;
        builder.park_after = self.park_after;
        builder.prefill_chunk = self.prefill_chunk;
        builder.threads = self.threads;
        builder.draft_tokens = self.draft_tokens;
        builder
    }
}

fn show(shown: &mut Option<ProgressBar>, progress: Progress<'_>) {
    let (label, done, total) = match progress {
        Progress::Download { file, done, total } => {
            (format!("downloading {}", file.escape_debug()), done, total)
        }
        Progress::Load { done, total } => ("loading".to_owned(), done, total),
    };
    shown.take_if(|bar| bar.message() != label);
    let bar = shown.get_or_insert_with(|| {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}");
        let bar = ProgressBar::new(total).with_style(style.expect("the template is valid"));
        if bar.is_hidden() && matches!(progress, Progress::Download { .. }) {
            let _ = writeln!(std::io::stderr(), "{label}");
        }
        bar.with_message(label)
            .with_finish(ProgressFinish::AndClear)
    });
    bar.set_length(total);
    bar.set_position(done);
}
