//! Tenants in the library.

use std::time::Duration;

use actorlm::{Device, Error, Runtime, SessionOptions, TenantInfo, TenantLimit, TenantPolicy};

use crate::fixtures::*;

on_every_device!(tenants_share_no_kv_and_get_the_bits_of_a_lone_run);

async fn info(runtime: &Runtime, name: &str) -> TenantInfo {
    let tenants = runtime.admin().tenants().await.unwrap();
    tenants
        .into_iter()
        .find(|tenant| tenant.name == name)
        .unwrap()
}

async fn with_policy(
    runtime: &Runtime,
    name: &str,
    change: impl FnOnce(&mut TenantPolicy),
) -> Runtime {
    let mut policy = TenantPolicy::default();
    change(&mut policy);
    runtime
        .admin()
        .set_tenant_policy(name, policy)
        .await
        .unwrap();
    runtime.for_tenant(name).unwrap()
}

fn limit_of<T>(outcome: Result<T, Error>) -> (TenantLimit, Duration) {
    match outcome.err() {
        Some(Error::TenantLimit {
            limit, retry_after, ..
        }) => (limit, retry_after),
        other => panic!("{other:?}"),
    }
}

async fn tenants_share_no_kv_and_get_the_bits_of_a_lone_run(device: Device) {
    let runtime = start(TINY, device).await;
    let lone = complete(&runtime, tokens(1, 70), greedy(6)).await;
    let mut tasks = tokio::task::JoinSet::new();
    for weight in 1..=3 {
        let tenant = with_policy(&runtime, &format!("t{weight}"), |policy| {
            policy.weight = weight
        })
        .await;
        tasks.spawn(async move {
            [
                complete(&tenant, tokens(1, 70), greedy(6)).await,
                complete(&tenant, tokens(1, 70), greedy(6)).await,
            ]
        });
    }
    assert!(
        tasks
            .join_all()
            .await
            .concat()
            .iter()
            .all(|reply| *reply == lone)
    );

    let usage = info(&runtime, "t2").await.usage;
    assert_eq!(
        (
            usage.prompt_tokens,
            usage.cached_tokens,
            usage.generated_tokens
        ),
        (140, 64, 12)
    );
}

#[tokio::test]
async fn a_reply_counts_the_pieces_that_were_read_and_one_that_fails_counts_nothing() {
    let runtime = tiny().await;
    let session = runtime
        .spawn_with(SessionOptions::default().tenant("a"))
        .await
        .unwrap();
    let mut reply = session.complete(tokens(1, 10), greedy(300)).await.unwrap();
    for _ in 0..3 {
        reply.next().await.unwrap().unwrap();
    }
    drop(reply);

    let mut failing = session.generate(greedy(300)).await.unwrap();
    failing.next().await.unwrap().unwrap();
    runtime.admin().restart(session.id()).await.unwrap();
    assert!(failing.finish().await.is_err());
    let usage = info(&runtime, "a").await.usage;
    assert_eq!(
        (
            usage.prompt_tokens,
            usage.generated_tokens,
            session.fork().await.unwrap().tenant()
        ),
        (10, 3, "a")
    );
    assert!(usage.computed_tokens >= 13);
}

#[tokio::test]
async fn each_limit_refuses_its_own_tenant_alone() {
    let runtime = tiny().await;
    let slow = with_policy(&runtime, "slow", |policy| {
        policy.tokens_per_minute = Some(6)
    })
    .await;
    complete(&slow, tokens(1, 50), greedy(16)).await;
    let session = slow.spawn().await.unwrap();
    let (limit, wait) = limit_of(session.append([5]).await);
    assert!(
        limit == TenantLimit::TokensPerMinute
            && wait <= Duration::from_secs(610)
            && wait > Duration::from_secs(300)
    );
    assert!(session.score([5]).await.is_err() && info(&runtime, "slow").await.past_limit);

    let small = with_policy(&runtime, "small", |policy| policy.max_sessions = Some(2)).await;
    let cached = small
        .spawn_with(SessionOptions::default().label("cache").evictable(true))
        .await
        .unwrap();
    cached.append([5]).await.unwrap();
    drop(cached);
    let kept = [labelled(&small, "one").await, labelled(&small, "two").await];
    assert!(matches!(
        small.session("cache").await,
        Err(Error::UnknownSession(_))
    ));
    assert_eq!(limit_of(kept[0].fork().await).0, TenantLimit::Sessions);
    complete(&runtime, tokens(1, 50), greedy(16)).await;
}

#[tokio::test]
async fn a_tenant_is_paused_and_drained_while_others_go_on() {
    let runtime = tiny().await;
    let admin = runtime.admin();
    let session = labelled(&runtime.for_tenant("a").unwrap(), "s").await;
    admin.pause_tenant("a").await.unwrap();
    let reply = session.complete([5, 6], greedy(4)).await.unwrap();
    complete(&runtime, [5, 6], greedy(4)).await;
    assert_eq!(info(&runtime, "a").await.usage.computed_tokens, 0);

    assert_eq!(admin.drain_tenant("a", Duration::ZERO).await.unwrap(), 1);
    assert!(reply.finish().await.unwrap().pieces.is_empty());
    assert!(matches!(
        session.append([7]).await,
        Err(Error::TenantDraining)
    ));
    complete(&runtime, [5, 6], greedy(4)).await;

    admin.resume_tenant("a").await.unwrap();
    assert_eq!(go_on(&session, greedy(4)).await.pieces.len(), 4);
    assert!(matches!(
        admin.pause_tenant("b").await,
        Err(Error::UnknownTenant(_))
    ));
    assert!(runtime.for_tenant("../b").is_err() && admin.inspect("s").await.is_err());
}

#[cfg(feature = "state")]
#[tokio::test]
async fn a_state_folder_keeps_tenants_apart_with_their_usage_until_one_is_erased() {
    let folder = tempfile::tempdir().unwrap();
    let open = async || {
        builder(TINY, Device::Cpu)
            .state_dir(folder.path())
            .start()
            .await
            .unwrap()
    };
    let runtime = open().await;
    for (seed, name) in [(1, "default"), (2, "a"), (3, "A")] {
        let session = labelled(&runtime.for_tenant(name).unwrap(), "same").await;
        session.append(tokens(seed, 40)).await.unwrap();
        go_on(&session, greedy(seed as usize)).await;
    }
    until_quiet(&runtime).await;
    let before = runtime.admin().tenants().await.unwrap();
    runtime.shutdown().await;

    let runtime = open().await;
    for old in &before {
        let new = info(&runtime, &old.name).await;
        assert!(
            new.usage == old.usage
                && new.stored_bytes == old.stored_bytes
                && new.stored_bytes > 160,
            "{new:?}"
        );
    }
    let full = with_policy(&runtime, "A", |policy| policy.max_stored_bytes = Some(100)).await;
    let session = full.session("same").await.unwrap();
    assert_eq!(session.history().await.unwrap()[..40], tokens(3, 40));
    assert_eq!(limit_of(session.append([5]).await).0, TenantLimit::Stored);
    session.close().await.unwrap();
    labelled(&full, "next").await;

    assert_eq!(
        runtime
            .admin()
            .erase_tenant("a")
            .await
            .unwrap()
            .generated_tokens,
        2
    );
    runtime.shutdown().await;
    let reader = actorlm::StateReader::open(folder.path()).unwrap();
    let sessions = Vec::from_iter(
        reader
            .list()
            .unwrap()
            .into_iter()
            .map(|session| session.tenant + "/" + &session.label),
    );
    assert_eq!(sessions, ["default/same", "A/next"]);
    assert_eq!(
        Vec::from_iter(reader.usage().unwrap().into_iter().map(|(name, _)| name)),
        ["A", "default"]
    );
}
