//! A runtime among a program's own ractor actors.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use actorlm::ractor::{Actor, ActorProcessingErr, ActorRef, SupervisionEvent};
use actorlm::{AdminMessage, Delivery, Device, Error, Event, ReplyMessage, SortBy};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;

use crate::fixtures::{TINY, builder, complete, greedy, tiny, until};

#[derive(Debug)]
enum Heard {
    Reply(Delivery<ReplyMessage>),
    Event(Delivery<Event>),
    ChildEnded,
}

/// Hands all that it hears to the test.
struct Listener(UnboundedSender<Heard>);

impl Actor for Listener {
    type Msg = Heard;
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<Heard>, (): ()) -> Result<(), ActorProcessingErr> {
        Ok(())
    }

    async fn handle(
        &self,
        _: ActorRef<Heard>,
        heard: Heard,
        (): &mut (),
    ) -> Result<(), ActorProcessingErr> {
        Ok(self.0.send(heard)?)
    }

    async fn handle_supervisor_evt(
        &self,
        myself: ActorRef<Heard>,
        event: SupervisionEvent,
        (): &mut (),
    ) -> Result<(), ActorProcessingErr> {
        if let SupervisionEvent::ActorTerminated(..) = event {
            myself.cast(Heard::ChildEnded)?;
        }
        Ok(())
    }
}

async fn listener() -> (ActorRef<Heard>, UnboundedReceiver<Heard>) {
    let (hears, heard) = unbounded_channel();
    (
        Actor::spawn(None, Listener(hears), ()).await.unwrap().0,
        heard,
    )
}

#[tokio::test]
async fn a_forwarded_reply_waits_for_its_actor_and_ends_with_the_whole() {
    let runtime = tiny().await;
    let (actor, mut heard) = listener().await;
    let expected = complete(&runtime, [5], greedy(200)).await;
    let session = runtime.spawn().await.unwrap();
    session
        .complete([5], greedy(200))
        .await
        .unwrap()
        .forward(actor.clone(), Heard::Reply);
    until(&runtime, |stats| {
        stats.stalled == 1 && stats.sampled_tokens == 200 + 32 + 64
    })
    .await;
    assert_eq!(heard.len(), 32);
    for piece in &expected.pieces {
        let Some(Heard::Reply(delivery)) = heard.recv().await else {
            panic!("not a reply")
        };
        assert!(matches!(&*delivery, ReplyMessage::Piece(got) if got == piece));
    }
    let Some(Heard::Reply(last)) = heard.recv().await else {
        panic!("not a reply")
    };
    assert!(matches!(last.into_inner(), ReplyMessage::Ended(Ok(whole)) if whole == expected));

    session
        .generate(greedy(500))
        .await
        .unwrap()
        .forward(actor.clone(), Heard::Reply);
    until(&runtime, |stats| stats.stalled == 1 && heard.len() == 32).await;
    actor.stop(None);
    until(&runtime, |stats| {
        stats.stalled + stats.running + stats.waiting == 0
    })
    .await;
    assert_eq!(session.history().await.unwrap().len(), 201 + 32);
}

#[tokio::test]
async fn a_parent_hears_events_and_the_runtimes_end() {
    let (parent, mut heard) = listener().await;
    let runtime = builder(TINY, Device::Cpu)
        .supervised_by(parent.clone())
        .start()
        .await
        .unwrap();
    runtime
        .admin()
        .forward_events(parent, Heard::Event)
        .await
        .unwrap();
    let session = runtime.spawn().await.unwrap();
    let spawned = Event::Spawned {
        session: session.id(),
        label: None,
    };
    assert!(matches!(heard.recv().await, Some(Heard::Event(event)) if *event == spawned));

    let supervisor = runtime.admin().supervisor();
    assert_eq!(
        supervisor
            .call(AdminMessage::Stats, None)
            .await
            .unwrap()
            .unwrap()
            .unwrap()
            .sessions,
        1
    );
    supervisor
        .call(AdminMessage::ShutDown, None)
        .await
        .unwrap()
        .unwrap()
        .unwrap();
    assert!(matches!(heard.recv().await, Some(Heard::ChildEnded)));
    assert!(matches!(session.append([5]).await, Err(Error::ShutDown)));
}

#[tokio::test]
async fn a_parents_end_shuts_the_runtime_down() {
    let (parent, _heard) = listener().await;
    let runtime = builder(TINY, Device::Cpu)
        .supervised_by(parent.clone())
        .start()
        .await
        .unwrap();
    let session = runtime.spawn().await.unwrap();
    let mut events = runtime.admin().subscribe().await.unwrap();
    parent.stop(None);
    assert_eq!(events.next().await, None);
    assert!(matches!(session.append([5]).await, Err(Error::ShutDown)));
}

#[test]
fn a_burst_of_lists_does_not_start_a_thread_each() {
    let threads = Arc::new(AtomicUsize::new(0));
    let counter = threads.clone();
    let tokio = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .on_thread_start(move || {
            counter.fetch_add(1, Ordering::Relaxed);
        })
        .build()
        .unwrap();
    tokio.block_on(async {
        let runtime = tiny().await;
        let mut sessions = Vec::new();
        let mut lists = JoinSet::new();
        for _ in 0..1000 {
            sessions.push(runtime.spawn().await.unwrap());
        }
        for _ in 0..256 {
            let admin = runtime.admin();
            lists.spawn(async move { admin.list(SortBy::Id).await.unwrap().len() });
        }
        assert_eq!(lists.join_all().await, [1000; 256]);
    });
    let threads = threads.load(Ordering::Relaxed);
    assert!(threads <= 8, "{threads} threads were started");
}
