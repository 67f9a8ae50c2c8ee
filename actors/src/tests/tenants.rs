//! How tenants share pages and streams.

use super::*;

async fn info(engine: &Engine, name: &str) -> TenantInfo {
    let tenants = engine.admin(AdminMessage::ListTenants).await.unwrap();
    tenants
        .into_iter()
        .find(|tenant| tenant.name == name)
        .unwrap()
}

async fn set_policy(engine: &Engine, name: &str, policy: TenantPolicy) {
    tell(engine, |reply| {
        AdminMessage::SetTenantPolicy(name.into(), policy, reply)
    })
    .await;
}

fn prompt(seed: usize, len: usize) -> Vec<u32> {
    vec![seed as u32; len]
}

async fn idle_session(engine: &Engine, tenant: &str, tokens: &[u32]) -> Tracked {
    let mut session = Tracked::spawn_for(engine, tenant).await;
    session.run(tokens, 1).await;
    session
}

/// Replies that nobody reads yet. Each runs until its credit is used up.
async fn start_replies(
    engine: &Engine,
    tenant: &str,
    count: usize,
    prompt_len: usize,
) -> Vec<(Tracked, Reader)> {
    let mut replies = Vec::new();
    for index in 0..count {
        let mut session = Tracked::spawn_for(engine, tenant).await;
        let reader = session.generate(&prompt(index, prompt_len), 60).await;
        replies.push((session, reader));
    }
    replies
}

async fn read_all(replies: Vec<(Tracked, Reader)>) {
    for (mut session, mut reader) in replies {
        session.read(&mut reader, 60).await.unwrap();
    }
}

/// An engine whose first step does not end until the sender is used, so that running tickets stay so.
async fn start_gated(capacity: Capacity) -> (Engine, std::sync::mpsc::Sender<()>) {
    let (open, gate) = std::sync::mpsc::channel();
    let mut device = Simulator::new(capacity);
    device.gate = Some(gate);
    let engine = Engine::start(settings(), move || {
        Ok((Box::new(device) as _, Drafting::Off))
    });
    (engine.await.unwrap(), open)
}

#[tokio::test]
async fn a_flood_that_holds_every_stream_or_page_gives_way_to_a_newcomer_and_keeps_its_bits() {
    for capacity in [
        capacity(1000, 1000, 6),
        capacity(100, 1000, 50),
        capacity(100, 0, 50),
    ] {
        let (engine, open) = start_gated(capacity).await;
        let flood = start_replies(&engine, "flood", 40, 150).await;
        let before = until(&engine, |stats| stats.running + stats.waiting == 40).await;
        assert!(before.waiting > 30, "{before:?}");

        let quiet = start_replies(&engine, "quiet", 1, 150).await;
        // A ticket that is preempted stops counting for its tenant at once.
        while info(&engine, "flood").await.running == before.running {
            tokio::task::yield_now().await;
        }
        assert_eq!(info(&engine, "quiet").await.waiting, 1);
        open.send(()).unwrap();
        read_all(quiet).await;
        read_all(flood).await;
        until_empty(&engine).await;
    }
}

#[tokio::test]
async fn waiting_tenants_are_admitted_by_weight() {
    let (engine, open) = start_gated(capacity(1000, 0, 8)).await;
    set_policy(
        &engine,
        "heavy",
        TenantPolicy {
            weight: 3,
            ..Default::default()
        },
    )
    .await;
    tell(&engine, AdminMessage::PauseAll).await;
    let light = start_replies(&engine, "light", 20, 5).await;
    let heavy = start_replies(&engine, "heavy", 20, 5).await;
    until(&engine, |stats| stats.held == 40).await;

    tell(&engine, AdminMessage::ResumeAll).await;
    until(&engine, |stats| stats.running == 8).await;
    assert_eq!(
        [
            info(&engine, "heavy").await.running,
            info(&engine, "light").await.running
        ],
        [6, 2]
    );
    open.send(()).unwrap();
    read_all(heavy).await;
    read_all(light).await;
}

#[tokio::test]
async fn the_tenant_with_the_most_pages_is_parked_first_unless_another_is_past_a_limit() {
    for is_limited in [false, true] {
        let engine = start(60, 1000, 8).await;
        let small = idle_session(&engine, "small", &prompt(1, 150)).await;
        let large = [
            idle_session(&engine, "large", &prompt(2, 150)).await,
            idle_session(&engine, "large", &prompt(3, 300)).await,
        ];
        until_quiet(&engine).await;
        if is_limited {
            set_policy(
                &engine,
                "small",
                TenantPolicy {
                    max_sessions: Some(1),
                    ..Default::default()
                },
            )
            .await;
            let second = SessionInit {
                tenant: small.handle.tenant().clone(),
                ..init(&engine, &[])
            };
            assert!(matches!(
                engine.spawn(second).await,
                Err(Error::TenantLimit {
                    limit: TenantLimit::Sessions,
                    ..
                })
            ));
        }

        idle_session(&engine, "newcomer", &prompt(4, 230)).await;
        until_quiet(&engine).await;
        let is_parked = [
            small.info().await.host_bytes > 0,
            large[0].info().await.host_bytes > 0,
        ];
        assert_eq!(is_parked, [is_limited, !is_limited]);
        let counted = info(&engine, "large").await;
        assert_eq!(
            counted.kv_bytes,
            large[0].info().await.kv_bytes + large[1].info().await.kv_bytes
        );
    }
}

#[tokio::test]
async fn a_prefix_is_shared_within_a_tenant_alone_and_not_after_its_erasure() {
    let engine = start(200, 0, 8).await;
    let shared_after = async |tenant: &str| {
        idle_session(&engine, tenant, &prompt(1, 65)).await;
        until_quiet(&engine).await.shared_tokens
    };
    assert_eq!(
        [
            shared_after("a").await,
            shared_after("b").await,
            shared_after("a").await
        ],
        [0, 0, 64]
    );

    engine
        .admin(|reply| AdminMessage::EraseTenant("a".into(), reply))
        .await
        .unwrap();
    assert_eq!(
        [shared_after("a").await, shared_after("b").await],
        [64, 128]
    );
}
