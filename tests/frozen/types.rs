//! The fields, variants and traits of the release's types. Most of this is checked by compiling it.

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use actorlm::serve::{ServeError, Server, Settings};
use actorlm::*;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::assert_keys;

macro_rules! has_fields {
    ($type:ty, $($field:ident: $field_type:ty),+) => {
        let _ = |value: $type| { $(let _: $field_type = value.$field;)+ };
    };
}

macro_rules! has_variants {
    ($type:ty, $($variant:pat),+) => {
        let _ = |value: &$type| [$(matches!(value, $variant)),+];
    };
}

macro_rules! implement {
    ($($type:ty),+: $($bounds:tt)+) => {{
        fn check<T: $($bounds)+>() {}
        $(check::<$type>();)+
    }};
}

#[test]
fn structs_keep_their_fields() {
    has_fields!(Piece, text: String, reasoning: String, tool_calls: Vec<ToolCall>, token: u32, logprob: f32, top_logprobs: Vec<Logprob>, logits_digest: u64, finish_reason: Option<FinishReason>);
    has_fields!(ToolCall, id: String, name: String, arguments: Map<String, Value>);
    has_fields!(Completion, text: String, reasoning: String, tool_calls: Vec<ToolCall>, pieces: Vec<Piece>, prompt_tokens: usize, finish_reason: FinishReason);
    has_fields!(Message, role: Role, content: String, reasoning: String, tool_calls: Vec<ToolCall>, tool_call_id: Option<String>);
    has_fields!(Tool, name: String, description: String, parameters: Value, strict: bool);
    has_fields!(Audit, device_pages: usize, host_pages: usize, streams: usize, driver_bytes: Option<u64>, problems: Vec<String>);
    has_fields!(Policy, priority: u32, token_rate: Option<f64>, length_limits: LengthLimits);
    has_fields!(SessionInfo, id: SessionId, label: Option<String>, state: Activity, history_tokens: usize, cached_tokens: usize, kv_bytes: u64, kv_peak_bytes: u64, host_bytes: u64, tokens_per_second: f64, busy: bool, idle: Duration, policy: Policy);
    has_fields!(Stats, device: String, device_reason: String, dispatch_reason: String, dispatch: Dispatch, failure: Option<String>, paused: bool, draining: bool);
    has_fields!(Stats, sessions: usize, running: usize, waiting: usize, stalled: usize, held: usize, parking: usize, parked: usize, streams: usize);
    has_fields!(Stats, kv_bytes: u64, kv_cached_bytes: u64, kv_budget_bytes: u64, host_bytes: u64, host_budget_bytes: u64);
    has_fields!(Stats, steps: u64, computed_tokens: u64, sampled_tokens: u64, shared_tokens: u64, drafted_tokens: u64, accepted_tokens: u64);
    has_fields!(Stats, expert_layers: u64, experts: u64, copied_pages: u64, parks: u64, wakes: u64, evictions: u64, restarts: u64);
    has_fields!(Settings, http: SocketAddr, grpc: SocketAddr, model_name: String, api_key: Option<String>, admin_key: Option<String>);
    has_fields!(Settings, allow_unauthenticated: bool, snapshot_dir: Option<PathBuf>, max_queue: usize, stall_timeout: Duration, drain_timeout: Duration);
}

/// These can be built or matched exhaustively, so they may not grow.
#[test]
fn exhaustive_types_keep_their_shape() {
    let logprob = Logprob {
        token: 1_u32,
        logprob: -0.5_f32,
    };
    assert_eq!(json!(logprob), json!({ "token": 1, "logprob": -0.5 }));
    let limits = LengthLimits {
        max_tokens: Some(1_usize),
        max_history: None::<usize>,
    };
    assert_eq!(
        json!(limits),
        json!({ "max_tokens": 1, "max_history": null })
    );
    assert_eq!(
        "4+64".parse::<KvWindow>().unwrap(),
        KvWindow {
            sink: 4_usize,
            recent: 64_usize
        }
    );
    let _ = |dispatch| match dispatch {
        Dispatch::Batched | Dispatch::Serial | Dispatch::Streams => {}
    };
    let _ = |target| match target {
        Target::Id(id) => SessionId::to_string(&id),
        Target::Label(label) => label,
    };
    let _ = |message| -> Result<Piece, Result<Completion, Error>> {
        match message {
            ReplyMessage::Piece(piece) => Ok(piece),
            ReplyMessage::Ended(outcome) => Err(outcome),
        }
    };
}

#[test]
fn enums_keep_their_variants() {
    use Activity::*;
    use Fault::*;

    let states = [
        Running, Waiting, Stalled, Throttled, Paused, Restarting, Parking, Idle, Parked,
    ];
    assert!(states.is_sorted());
    assert_eq!(
        json!(states),
        json!([
            "running",
            "waiting",
            "stalled",
            "throttled",
            "paused",
            "restarting",
            "parking",
            "idle",
            "parked"
        ])
    );
    let faults = [
        FailedAllocation,
        FailedRow,
        LostDevice,
        FlippedKvBit,
        SwappedPages,
        LeakedPage,
        LostToken,
    ];
    assert_eq!(
        json!(faults),
        json!([
            "failed_allocation",
            "failed_row",
            "lost_device",
            "flipped_kv_bit",
            "swapped_pages",
            "leaked_page",
            "lost_token"
        ])
    );
    let orders = json!([
        "id",
        "label",
        "state",
        "kv_bytes",
        "tokens_per_second",
        "history_tokens",
        "idle"
    ]);
    assert_eq!(
        serde_json::from_value::<Vec<SortBy>>(orders).unwrap(),
        [
            SortBy::Id,
            SortBy::Label,
            SortBy::State,
            SortBy::KvBytes,
            SortBy::TokensPerSecond,
            SortBy::HistoryTokens,
            SortBy::Idle
        ]
    );
    assert_eq!(
        json!([Role::System, Role::User, Role::Assistant, Role::Tool]),
        json!(["system", "user", "assistant", "tool"])
    );
    assert_spelled(&[
        (Device::Auto, "auto"),
        (Device::Cpu, "cpu"),
        (Device::Cuda(1), "cuda:1"),
        (Device::Wgpu, "wgpu"),
    ]);
    assert_spelled(&[
        (Weights::Auto, "auto"),
        (Weights::Int8, "int8"),
        (Weights::Int4, "int4"),
    ]);
    assert_spelled(&[
        (KvDtype::Bf16, "bf16"),
        (KvDtype::Int8, "int8"),
        (KvDtype::Int4, "int4"),
    ]);

    has_variants!(
        FinishReason,
        FinishReason::EndOfSequence,
        FinishReason::StopString,
        FinishReason::Length,
        FinishReason::Cancelled
    );
    let _ = [
        Speculation::Off,
        Speculation::Ngram,
        Speculation::Model(PathBuf::new()),
    ];
    let _ = [
        ToolChoice::Auto,
        ToolChoice::None,
        ToolChoice::Required,
        ToolChoice::Named(String::new()),
    ];
    let _ = [Input::Text(String::new()), Input::Tokens(Vec::<u32>::new())];
    let _ = [
        Progress::Download {
            file: "",
            done: 0_u64,
            total: 0_u64,
        },
        Progress::Load {
            done: 0_u64,
            total: 0_u64,
        },
    ];
}

fn assert_spelled<T: FromStr<Err: Debug> + Display + PartialEq + Debug>(spellings: &[(T, &str)]) {
    for (value, text) in spellings {
        assert_eq!(value.to_string(), *text);
        assert_eq!(text.parse::<T>().unwrap(), *value);
    }
}

#[test]
fn events_keep_their_fields_and_their_json() {
    let session = SessionId::from(7_u64);
    let text = || String::from("x");
    let events = [
        Event::Spawned {
            session,
            label: Some(text()),
        },
        Event::Closed {
            session,
            expired: true,
        },
        Event::Parked { session },
        Event::Woken { session },
        Event::Evicted { session },
        Event::Restarted {
            session,
            cause: text(),
        },
        Event::Paused {
            session: Some(session),
        },
        Event::Resumed {
            session: Some(session),
        },
        Event::PolicyChanged {
            session,
            policy: Policy::default(),
        },
        Event::DispatchChanged {
            dispatch: Dispatch::Serial,
        },
        Event::Draining,
        Event::DeviceLost { cause: text() },
        Event::Missed { count: 1_u64 },
    ];
    let by_name = events.map(|event| {
        (
            json!(event)["event"].as_str().unwrap().to_owned(),
            json!(event),
        )
    });
    assert_keys("events", &Value::from_iter(by_name));
}

#[test]
fn errors_keep_their_fields() {
    let text = || String::from("x");
    let got = 2_usize;
    let limit = 1_usize;
    let model_errors = [
        ModelError::NotFound {
            name: PathBuf::new(),
            cure: text(),
        },
        ModelError::File {
            path: PathBuf::new(),
            cause: text(),
        },
        ModelError::file(std::path::Path::new("a"), "x"),
        ModelError::Unsupported(text()),
        ModelError::Policy(text()),
        ModelError::DeviceUnavailable(text()),
        ModelError::Memory(text()),
        ModelError::DeviceFailed(text()),
    ];
    let errors = [
        Error::Busy,
        Error::Closed,
        Error::ShutDown,
        Error::TooManySessions { limit },
        Error::Draining,
        Error::Restarted,
        Error::Cancelled,
        Error::UnknownSession(Target::from("x")),
        Error::LabelTaken(text()),
        Error::SessionLimit { got, limit },
        Error::Storage {
            path: PathBuf::new(),
            cause: text(),
        },
        Error::EmptyPrompt,
        Error::UnknownToken {
            token: 2_u32,
            vocab_size: limit,
        },
        Error::ContextOverflow { got, limit },
        Error::KvOverflow { got, limit },
        Error::InvalidValue {
            name: "x",
            got: text(),
            allowed: text(),
        },
        Error::invalid("x", 1, "y"),
        Error::NonFiniteLogits,
        Error::Text(text()),
        Error::Constraint(text()),
        Error::Download(text()),
    ];
    let errors = errors.into_iter().chain(model_errors.map(Error::Model));
    let serve_errors = [
        ServeError::Settings(text()),
        ServeError::Listen {
            address: Settings::default().http,
            cause: std::io::ErrorKind::AddrInUse.into(),
        },
    ];
    for error in errors.map(ServeError::Runtime).chain(serve_errors) {
        assert!(!error.to_string().is_empty());
    }
}

#[test]
fn admin_messages_keep_their_arguments() {
    use AdminMessage::*;
    type Plain<T> = fn(ReplyTo<T>) -> AdminMessage;
    type With<A, T> = fn(A, ReplyTo<T>) -> AdminMessage;
    type Setter<A> = fn(Target, A, ReplyTo<()>) -> AdminMessage;

    let _: [Plain<()>; 3] = [PauseAll, ResumeAll, ShutDown];
    let _: [With<Target, ()>; 6] = [Cancel, Pause, Resume, Park, Restart, Crash];
    let _: Plain<actorlm::Stats> = Stats;
    let _: Plain<actorlm::Audit> = Audit;
    let _: Plain<Events> = Subscribe;
    let _: With<SortBy, Vec<SessionInfo>> = List;
    let _: With<Target, SessionInfo> = Inspect;
    let _: With<Target, usize> = Close;
    let _: With<Dispatch, ()> = SetDispatch;
    let _: With<Duration, usize> = Drain;
    let _: With<Fault, ()> = Inject;
    let _: Setter<u32> = SetPriority;
    let _: Setter<Option<f64>> = SetTokenRate;
    let _: Setter<LengthLimits> = SetLengthLimits;
    let _ = |port: ractor::RpcReplyPort<Result<(), Error>>| -> ReplyTo<()> { port };
}

#[test]
fn types_keep_their_traits() {
    implement!(Runtime, RuntimeBuilder, Session, SessionOptions, Admin, Turn, Stats, ReplyMessage: Debug + Clone + Send + Sync + Unpin);
    implement!(Reply: Debug + Send + Unpin + futures_core::Stream<Item = Result<Piece, Error>>);
    implement!(Events, AdminMessage: Debug + Send);
    implement!(Server, Settings: Send + Sync);
    implement!(Delivery<u8>: Debug + Send + Sync + std::ops::Deref<Target = u8>);
    implement!(Error, ModelError: std::error::Error + Clone + Send + Sync + 'static);
    implement!(ServeError: std::error::Error + Send + Sync + From<Error>);
    implement!(Error: From<ModelError>);
    implement!(Piece, Completion, Sampling, SessionInfo, Event, Policy, Logprob: Debug + Clone + PartialEq + Send + Sync);
    implement!(Message, Tool, ToolCall, ToolChoice, Input, Speculation, Target, Audit: Debug + Clone + Eq + Send + Sync);
    implement!(Role, FinishReason, SortBy, Dispatch, Device, Weights, LengthLimits: Debug + Copy + Eq);
    implement!(Fault, KvDtype, KvWindow: Debug + Copy + Eq + Hash);
    implement!(SessionId, Activity: Debug + Copy + Ord + Hash + Serialize);
    implement!(Progress<'static>, Policy, Logprob: Debug + Copy);
    implement!(Sampling, SessionOptions, Speculation, ToolChoice, Activity, SortBy, Policy, LengthLimits: Default);
    implement!(Logprob, Device, Weights, KvDtype, Settings: Default + Clone);
    implement!(Message, Role, Tool, Policy, LengthLimits, Fault, Dispatch: Serialize + DeserializeOwned);
    implement!(Stats, SessionInfo, Audit, Event: Serialize);
    implement!(SessionId, Target, Dispatch, KvWindow: Display);
    implement!(Target: From<SessionId> + From<&'static str> + From<String>);
    implement!(Turn: From<String> + From<&'static str> + From<&'static String> + From<Message> + From<Vec<Message>>);
    implement!(Input: From<String> + From<&'static str> + From<&'static String>);
    implement!(Input: From<Vec<u32>> + From<&'static [u32]> + From<&'static Vec<u32>> + From<[u32; 2]>);
}
