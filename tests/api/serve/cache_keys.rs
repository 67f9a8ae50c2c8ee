//! Sessions that HTTP keys make are a cache, and those that users name are not.

use actorlm::{Device, Runtime, SortBy};
use serde_json::json;

use super::http::{CHAT, answer, ask, post};
use super::{Client, serve};
use crate::fixtures::{TINY, builder, until};

async fn status(address: &str, fields: serde_json::Value) -> u16 {
    answer(post(address, CHAT).json(&ask(fields))).await.0
}

async fn keys(runtime: &Runtime) -> Vec<String> {
    let sessions = runtime.admin().list(SortBy::Label).await.unwrap();
    let labels = sessions.into_iter().filter_map(|session| session.label);
    labels
        .filter_map(|label| Some(label.strip_prefix("http:")?.to_owned()))
        .collect()
}

#[tokio::test]
async fn the_least_recently_used_key_gives_way_also_after_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let settings = builder(TINY, Device::Cpu)
        .max_sessions(3)
        .state_dir(folder.path());
    let runtime = settings.clone().start().await.unwrap();
    let (address, _) = serve(&runtime, |_| ()).await;
    for key in ["a", "b", "c", "a", "d"] {
        assert_eq!(
            status(&address, json!({ "prompt_cache_key": key })).await,
            200
        );
    }
    assert_eq!(keys(&runtime).await, ["a", "c", "d"]);
    runtime.shutdown().await;

    let runtime = settings.start().await.unwrap();
    let (address, _) = serve(&runtime, |_| ()).await;
    assert_eq!(
        status(&address, json!({ "prompt_cache_key": "e" })).await,
        200
    );
    assert_eq!(keys(&runtime).await, ["a", "d", "e"]);
    for key in ["f", "g", "h"] {
        assert_eq!(
            status(&address, json!({ "prompt_cache_key": key })).await,
            200
        );
    }
    assert_eq!(status(&address, json!({ "n": 3 })).await, 200);
}

#[tokio::test]
async fn a_named_session_takes_a_keys_place_and_never_gives_up_its_own() {
    let runtime = builder(TINY, Device::Cpu)
        .max_sessions(2)
        .start()
        .await
        .unwrap();
    let (address, grpc) = serve(&runtime, |_| ()).await;
    let mut client = Client::new(&grpc, None);
    let first = client.open(vec![5], vec![]).await.unwrap();
    for key in ["a", "b"] {
        assert_eq!(
            status(&address, json!({ "prompt_cache_key": key })).await,
            200
        );
    }
    let second = client.open(vec![5], vec![]).await.unwrap();
    assert_eq!(
        status(&address, json!({ "prompt_cache_key": "c" })).await,
        429
    );
    for session in [first, second] {
        assert_eq!(client.generate(&session, 2).await.unwrap().0.len(), 2);
    }
}

#[tokio::test]
async fn a_refused_request_leaves_no_session() {
    let runtime = builder(TINY, Device::Cpu)
        .max_sessions(8)
        .start()
        .await
        .unwrap();
    let (address, _) = serve(&runtime, |_| ()).await;
    let refused = [
        json!({ "messages": [{ "role": "user", "content": "9 ".repeat(3000) }] }),
        json!({ "messages": [] }),
        json!({ "response_format": { "type": "regex", "regex": "(" } }),
        json!({ "logit_bias": { "9999": 1 } }),
        json!({ "n": 9 }),
    ];
    for (index, mut fields) in refused.into_iter().enumerate() {
        fields["prompt_cache_key"] = index.to_string().into();
        assert_eq!(status(&address, fields).await, 400, "{index}");
    }
    until(&runtime, |stats| {
        stats.sessions == 0 && stats.history_bytes == 0
    })
    .await;
}
