//! gRPC.

use actorlm::serve::connect;
use actorlm::serve::proto::actorlm::storage_service_client::StorageServiceClient;
use actorlm::serve::proto::actorlm::{self as proto, Nothing, output::Payload};
use actorlm::{Device, Sampling, SessionOptions};
use serde_json::json;
use tonic::Code;

use super::{Client, read, serve};
use crate::fixtures::{
    TINY, builder, complete, greedy, sized, start, tiny, tokens, unshared, until,
};

async fn many_clients_at_once_each_get_the_bits_of_a_lone_run(device: Device) {
    let (_, address) = serve(&start(TINY, device).await, |_| ()).await;
    let (count, len) = sized(device, (256, 24), (6, 6));
    let prompt = |seed: u64| tokens(seed % 200, 5 + seed as usize % 60);
    let ask = move |seed: u64| {
        let mut client = Client::new(&address, None);
        tokio::spawn(async move {
            let session_id = client.open(prompt(seed), Vec::new()).await.unwrap();
            let sampling = proto::Sampling {
                max_tokens: Some(len),
                seed: Some(seed),
                temperature: Some(0.9),
                ..Default::default()
            };
            let request = proto::CompleteRequest {
                session_id,
                input: None,
                sampling: Some(sampling),
            };
            let mut outputs = client
                .sessions
                .complete(request)
                .await
                .unwrap()
                .into_inner();
            let mut bits = Vec::new();
            while let Some(Payload::Piece(piece)) =
                outputs.message().await.unwrap().unwrap().payload
            {
                bits.push((piece.token_id, piece.logits_digest));
            }
            bits
        })
    };
    let tasks: Vec<_> = (0..count).map(ask).collect();
    let alone = unshared(TINY, device).await;
    for (seed, task) in (0..).zip(tasks) {
        let expected = complete(
            &alone,
            prompt(seed),
            greedy(len as usize).temperature(0.9).seed(seed),
        )
        .await
        .pieces;
        assert_eq!(
            task.await.unwrap(),
            Vec::from_iter(
                expected
                    .iter()
                    .map(|piece| (piece.token, piece.logits_digest))
            )
        );
    }
}

on_every_device!(many_clients_at_once_each_get_the_bits_of_a_lone_run);

#[tokio::test]
async fn each_failure_has_its_status() {
    let runtime = builder(TINY, Device::Cpu)
        .max_sessions(4)
        .max_context(64)
        .start()
        .await
        .unwrap();
    let mut client = Client::new(
        &serve(&runtime, |settings| settings.max_queue = 2).await.1,
        None,
    );
    let [empty, first, second] = [
        client.open(vec![], vec![]).await,
        client.open(vec![5], vec![]).await,
        client.open(vec![6; 60], vec![]).await,
    ]
    .map(Result::unwrap);
    runtime
        .spawn_with(SessionOptions::default().label("http:guessed"))
        .await
        .unwrap();
    for (session, max_tokens, code) in [
        (&*empty, 1, Code::InvalidArgument),
        (&first, 0, Code::InvalidArgument),
        ("nobody", 1, Code::NotFound),
        ("http:guessed", 1, Code::NotFound),
    ] {
        assert_eq!(
            client
                .generate(session, max_tokens)
                .await
                .unwrap_err()
                .code(),
            code
        );
    }
    assert_eq!(
        client.open(vec![], vec![333]).await.unwrap_err().code(),
        Code::InvalidArgument
    );
    assert_eq!(
        client.open(vec![], vec![]).await.unwrap_err().code(),
        Code::ResourceExhausted
    );

    client.admin.pause_all(Nothing {}).await.unwrap();
    let cancelled = client.start(&first, 9).await.unwrap();
    assert_eq!(
        client.generate(&first, 1).await.unwrap_err().code(),
        Code::Aborted
    );
    let truncated = client.start(&second, 9).await.unwrap();
    assert_eq!(
        client.generate(&empty, 1).await.unwrap_err().code(),
        Code::ResourceExhausted
    );
    client
        .admin
        .cancel(proto::Target { session: first })
        .await
        .unwrap();
    assert_eq!(read(cancelled).await.unwrap(), (vec![], 3));
    client.admin.resume_all(Nothing {}).await.unwrap();
    assert_eq!(
        read(truncated)
            .await
            .map(|(tokens, reason)| (tokens.len(), reason))
            .unwrap(),
        (4, 4)
    );
    assert_eq!(
        client.generate(&second, 1).await.unwrap_err().code(),
        Code::InvalidArgument
    );
}

#[tokio::test]
async fn snapshots_stay_in_their_folder_and_forks_go_their_own_way() {
    let runtime = tiny().await;
    let folder = tempfile::tempdir().unwrap();
    let mut client = Client::new(
        &serve(&runtime, |settings| {
            settings.snapshot_dir = Some(folder.path().join("in"))
        })
        .await
        .1,
        None,
    );
    let expected = complete(&runtime, tokens(1, 40), greedy(8)).await.tokens();
    let session_id = client.open(tokens(1, 40), vec![expected[5]]).await.unwrap();
    let ended = expected
        .split_inclusive(|token| *token == expected[5])
        .next()
        .unwrap()
        .to_vec();
    let save = |name: &str| proto::SaveRequest {
        session_id: session_id.clone(),
        name: name.into(),
        without_kv: false,
    };
    for name in ["../out", "/out", "", ".", "a.b", &"n".repeat(65)] {
        assert_eq!(
            client.sessions.save(save(name)).await.unwrap_err().code(),
            Code::InvalidArgument
        );
    }
    client.sessions.save(save("kept")).await.unwrap();
    assert!(
        folder.path().join("in/kept.session").exists()
            && folder.path().read_dir().unwrap().count() == 1
    );

    let load = proto::LoadRequest {
        name: "kept".into(),
        ..Default::default()
    };
    let loaded = client
        .sessions
        .load(load.clone())
        .await
        .unwrap()
        .into_inner()
        .session_id;
    let fork = client
        .sessions
        .fork(proto::ForkRequest {
            session_id: session_id.clone(),
            ..Default::default()
        })
        .await
        .unwrap()
        .into_inner()
        .session_id;
    client
        .sessions
        .rewind(proto::RewindRequest {
            session_id,
            length: 3,
        })
        .await
        .unwrap();
    for session in [loaded, fork] {
        assert_eq!(
            client.generate(&session, 8).await.unwrap(),
            (ended.clone(), 2)
        );
    }
    client
        .sessions
        .delete_snapshot(proto::DeleteSnapshotRequest {
            name: "kept".into(),
        })
        .await
        .unwrap();
    assert_eq!(
        client.sessions.load(load).await.unwrap_err().code(),
        Code::NotFound
    );
}

#[tokio::test]
async fn clients_and_admins_need_their_own_keys() {
    let runtime = tiny().await;
    let (_, address) = serve(&runtime, |settings| {
        (settings.api_key, settings.admin_key) = (Some("user".into()), Some("root".into()))
    })
    .await;
    for (key, expected) in [
        (None, [false, false]),
        (Some("user"), [true, false]),
        (Some("root"), [false, true]),
    ] {
        let mut client = Client::new(&address, key);
        let outcomes = [
            client.open(vec![5], vec![]).await.map(drop),
            client.admin.get_stats(Nothing {}).await.map(drop),
        ];
        assert_eq!(
            outcomes.map(|outcome| outcome.map_err(|status| status.code())),
            expected.map(|is_let_in| if is_let_in {
                Ok(())
            } else {
                Err(Code::Unauthenticated)
            })
        );
    }
    let mut admin = Client::new(&address, Some("root")).admin;
    let mut storage = StorageServiceClient::new(connect(&address, Some("root")).unwrap());
    let storage_stats = storage.get_stats(proto::GetStorageStatsRequest {}).await;
    let mut served = json!(admin.get_stats(Nothing {}).await.unwrap().get_ref());
    for (name, value) in json!(storage_stats.unwrap().get_ref()).as_object().unwrap() {
        served[name] = value.clone();
    }
    assert_eq!(served, json!(runtime.admin().stats().await.unwrap()));
    let injected = admin
        .inject(proto::InjectRequest {
            fault: "lost_device".into(),
        })
        .await;
    assert!(injected.unwrap_err().message().contains("--allow-faults"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_never_reads_is_cancelled_and_harms_nobody() {
    let runtime = tiny().await;
    let (_, address) = serve(&runtime, |settings| {
        settings.stall_timeout = std::time::Duration::from_secs(2)
    })
    .await;
    let endpoint = tonic::transport::Endpoint::from_shared(format!("http://{address}"))
        .unwrap()
        .initial_stream_window_size(100);
    let mut deaf =
        proto::session_service_client::SessionServiceClient::new(endpoint.connect().await.unwrap());
    let mut client = Client::new(&address, None);
    let session_id = client.open(vec![5], vec![]).await.unwrap();
    let sampling = Some(proto::Sampling {
        top_logprobs: 20,
        ..Default::default()
    });
    let mut unread = deaf
        .complete(proto::CompleteRequest {
            session_id: session_id.clone(),
            input: None,
            sampling,
        })
        .await
        .unwrap()
        .into_inner();
    until(&runtime, |stats| stats.stalled == 1).await;

    let other = client.open(tokens(2, 30), vec![]).await.unwrap();
    assert_eq!(
        client.generate(&other, 50).await.unwrap().0,
        complete(
            &runtime,
            tokens(2, 30),
            Sampling::greedy().max_tokens(50).ignore_eos(true)
        )
        .await
        .tokens()
    );
    until(&runtime, |stats| stats.stalled + stats.running == 0).await;
    let mut seen = 0;
    let status = loop {
        match unread.message().await {
            Ok(output) => seen += usize::from(output.unwrap().payload.is_some()),
            Err(status) => break status,
        }
    };
    assert_eq!(status.code(), Code::Cancelled);
    assert_eq!(
        client
            .sessions
            .get_history(proto::GetHistoryRequest { session_id })
            .await
            .unwrap()
            .get_ref()
            .token_ids
            .len(),
        1 + seen
    );
}
