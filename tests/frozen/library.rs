//! Every function and method of the release's library.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use actorlm::ractor::{
    self, Actor, ActorProcessingErr, ActorRef, DerivedActorRef, SupervisionEvent,
};
use actorlm::*;
use serde_json::{Map, json};
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use crate::{MODEL, assert_keys};

const HOUR: Duration = Duration::from_secs(3600);

fn builder() -> RuntimeBuilder {
    Runtime::builder(MODEL)
        .device(Device::Cpu)
        .kv_budget(16 << 20)
}

fn tokens(count: usize) -> Sampling {
    Sampling::greedy().max_tokens(count).ignore_eos(true)
}

/// Passes on what it receives.
struct Inbox;

#[derive(Debug)]
enum Mail {
    Reply(Delivery<ReplyMessage>),
    Event(Delivery<Event>),
}

impl Actor for Inbox {
    type Msg = Mail;
    type State = mpsc::UnboundedSender<Mail>;
    type Arguments = Self::State;

    async fn pre_start(
        &self,
        _: ActorRef<Mail>,
        sender: Self::State,
    ) -> Result<Self::State, ActorProcessingErr> {
        Ok(sender)
    }

    async fn handle(
        &self,
        _: ActorRef<Mail>,
        mail: Mail,
        sender: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        Ok(sender.send(mail)?)
    }

    async fn handle_supervisor_evt(
        &self,
        _: ActorRef<Mail>,
        _: SupervisionEvent,
        _: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        Ok(())
    }
}

#[tokio::test]
async fn every_setting_of_the_builder() -> Result<(), Error> {
    let folder = tempfile::tempdir().unwrap();
    let loaded = Arc::new(AtomicU64::new(0));
    let seen = loaded.clone();
    let settings = Runtime::builder("tests/fixtures/tiny-gemma3")
        .device(Device::Cpu)
        .dispatch(Dispatch::Serial)
        .kv_budget(16 << 20)
        .kv_dtype(KvDtype::Int8)
        .kv_window(KvWindow {
            sink: 4,
            recent: 16,
        })
        .host_budget(1 << 20)
        .park_after(HOUR)
        .expire_after(HOUR)
        .prefix_sharing(false)
        .state_dir(folder.path())
        .max_context(100)
        .max_sessions(4)
        .prefill_chunk(16)
        .threads(1)
        .weights(Weights::Int8)
        .speculate(Speculation::Ngram)
        .allow_faults(true)
        .random_weights(true)
        .on_progress(move |progress| {
            if let Progress::Load { done, .. } = progress {
                seen.fetch_max(done, Ordering::Relaxed);
            }
        });
    settings.check().await?;
    let runtime: Runtime = settings.start().await?;
    assert_eq!(runtime.max_context(), 100_usize);
    assert!(loaded.load(Ordering::Relaxed) > 0);
    runtime.admin().inject(Fault::FailedRow).await?;
    let reply = runtime.spawn().await?.complete([5], tokens(1)).await?;
    assert!(matches!(reply.finish().await, Err(Error::NonFiniteLogits)));
    runtime.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn raw_sessions_forks_and_snapshots() -> Result<(), Error> {
    let runtime = builder().start().await?;
    let ids: Vec<u32> = runtime.tokenize("the river")?;
    assert_eq!(runtime.detokenize(&ids)?, "the river");
    assert!(runtime.token_bytes(ids[0])?.starts_with(b"t"));
    assert_eq!(runtime.vocab_size(), 333_usize);

    let session: Session = runtime
        .spawn_with(SessionOptions::default().label("trunk").end_tokens([3]))
        .await?;
    assert_eq!(session.label(), Some("trunk"));
    assert_eq!(runtime.session("trunk").await?.id(), session.id());
    assert_eq!(session.append([5, 6, 7]).await?, 3_usize);
    let sampling = Sampling::with_temperature(0.5)
        .temperature(0.9)
        .top_k(40)
        .top_p(0.9)
        .min_p(0.01)
        .repetition_penalty(1.1)
        .presence_penalty(0.1)
        .frequency_penalty(0.1)
        .logit_bias(9, 100.0)
        .seed(1)
        .max_tokens(2)
        .stop("never")
        .top_logprobs(2);
    sampling.check()?;
    let mut reply: Reply = session.generate(sampling).await?;
    let first: Piece = reply.next().await.unwrap()?;
    assert_eq!(first.top_logprobs.len(), 2);
    assert!(reply.cached_tokens() <= reply.prompt_tokens());
    let rest: Completion = reply.finish().await?;
    assert_eq!(rest.tokens(), [9]);

    session.rewind(4).await?;
    let folder = tempfile::tempdir().unwrap();
    let [full, small] = ["full", "small"].map(|name| folder.path().join(name));
    session.save(&full).await?;
    session.save_without_kv(&small).await?;
    for copy in [
        session.fork().await?,
        session.fork_as("branch").await?,
        runtime.load(&full).await?,
        runtime.load_as(&small, "loaded").await?,
    ] {
        assert_eq!(copy.history().await?, [5, 6, 7, 9]);
        assert_eq!(copy.close().await?, 4_usize);
    }
    let digits = Sampling::greedy().regex("[0-9]{2}");
    assert_eq!(
        session
            .complete_whole("a", digits)
            .await?
            .finish()
            .await?
            .text
            .len(),
        2
    );
    assert_keys("SessionInfo", &json!(session.info().await?));
    Ok(())
}

#[tokio::test]
async fn chats_and_tools() -> Result<(), Error> {
    let runtime = builder().start().await?;
    let tool = Tool::new("ping", "Pings.", json!({ "properties": {} })).strict(true);
    assert_keys("Tool", &json!(tool));
    let options = SessionOptions::default()
        .system("Be brief.")
        .tool(tool)
        .template_argument("date", "today");
    let session = runtime.spawn_with(options).await?;
    let sampling = Sampling::greedy()
        .tool_choice(ToolChoice::Required)
        .parallel_tool_calls(false);
    let called = session.chat("Ping.", sampling).await?.finish().await?;
    let mut message = Message::assistant("");
    for piece in &called.pieces {
        message.push(piece);
    }
    assert_eq!(session.messages().last(), Some(&message));
    assert_keys(
        "Message",
        &json!([
            message,
            Message::tool_result(&ToolCall::new("id", "ping", Map::new()), "pong")
        ]),
    );

    let messages = vec![
        Message::system("Hi."),
        Message::user("One."),
        Message::new(Role::Assistant, "Two."),
        Message::user("Three."),
    ];
    let turn = Turn::whole(SessionOptions::default(), messages);
    let sampling = Sampling::greedy().json_schema(json!({ "const": 7 }));
    assert_eq!(
        session
            .chat(turn, sampling)
            .await?
            .finish()
            .await?
            .text
            .trim(),
        "7"
    );
    assert_eq!(session.messages().len(), 5);
    Ok(())
}

#[tokio::test]
async fn every_admin_call() -> Result<(), Error> {
    let runtime = builder().host_budget(1 << 20).start().await?;
    let admin: Admin = runtime.admin();
    let mut events: Events = admin.subscribe().await?;
    let session = runtime
        .spawn_with(SessionOptions::default().label("a"))
        .await?;
    session.append([5, 6]).await?;
    assert!(matches!(events.next().await, Some(Event::Spawned { .. })));
    admin.cancel("a").await?;
    admin.pause("a").await?;
    admin.resume(session.id()).await?;
    admin.pause_all().await?;
    admin.resume_all().await?;
    admin.set_priority("a", 20).await?;
    admin.set_token_rate("a", Some(5.0)).await?;
    admin
        .set_length_limits("a", LengthLimits::default())
        .await?;
    admin.set_dispatch(Dispatch::Streams).await?;
    admin.park("a").await?;
    admin.restart("a").await?;
    admin.crash("a").await?;
    let policy = admin.inspect("a").await?.policy;
    assert_eq!(policy.priority, 20);
    assert_eq!(admin.list(SortBy::Id).await?.len(), 1);
    assert_keys("Audit", &json!(admin.audit().await?));
    assert_keys("Stats", &json!(admin.stats().await?));
    let supervisor: DerivedActorRef<AdminMessage> = admin.supervisor();
    assert_eq!(
        supervisor
            .call(AdminMessage::Stats, None)
            .await
            .unwrap()
            .unwrap()?
            .sessions,
        1
    );
    assert_eq!(admin.close("a").await?, 2_usize);
    assert_eq!(admin.drain(HOUR).await?, 0_usize);
    admin.shutdown().await;
    assert!(matches!(runtime.spawn().await, Err(Error::ShutDown)));
    Ok(())
}

#[tokio::test]
async fn replies_and_events_reach_a_ractor_actor() -> Result<(), Error> {
    let (sender, mut mail) = mpsc::unbounded_channel();
    let (inbox, _) = ractor::Actor::spawn(None, Inbox, sender).await.unwrap();
    let runtime = builder().supervised_by(inbox.clone()).start().await?;
    let events: AbortHandle = runtime
        .admin()
        .forward_events(inbox.clone(), Mail::Event)
        .await?;
    let session = runtime.spawn().await?;
    assert!(
        matches!(mail.recv().await, Some(Mail::Event(event)) if matches!(*event, Event::Spawned { .. }))
    );
    events.abort();
    let _: AbortHandle = session
        .complete([5], tokens(1))
        .await?
        .forward(inbox, Mail::Reply);
    let Some(Mail::Reply(delivery)) = mail.recv().await else {
        panic!("no reply came");
    };
    assert!(matches!(delivery.into_inner(), ReplyMessage::Piece(_)));
    Ok(())
}
